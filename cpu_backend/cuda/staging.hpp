// A staging area is pinned memory through which a stream and the workers exchange a batch. A round is one use of it:
// the stream copies inputs in and signals, the workers compute, and the stream copies the output back. An area has one
// round at a time. This file is the CPU's side. It makes no CUDA call, so no lock of the driver's can keep it from
// releasing a stream.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cpu_backend/cuda/driver.hpp"
#include "cpu_backend/cuda/link.hpp"
#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"

namespace hostmoe::cuda {

class StagingArea;

// What a round computes. A graph replays a fixed pointer to it, so it never changes or moves.
struct Request {
  StagingArea* area = nullptr;
  std::weak_ptr<const moe::LoadedLayer> layer;
  int tokens = 0;
  int top_k = 0;
  int hidden_size = 0;
  int experts = 0;
  bool has_mask = false;  // The mask is Batch::skipped_experts.
  DType hidden_type{};
  DType id_type{};
  DType weight_type{};
  DType output_type{};
  int deferred_experts = 0;
  bool adds_deferred = false;  // It adds the sum that the area's previous round deferred.

  bool operator<(const Request& other) const;
};

// The head of a staging area. The stream writes only constants, so that a graph can replay it.
struct Flags {
  // The stream sets it to a Request's address once the inputs are staged; the CPU takes it and leaves 0.
  alignas(runtime::kContendedAlignment) std::atomic<std::uint64_t> ready{0};

  // The stream clears `done` before it sets `ready`, and waits until these two, as one 64-bit word, are not 0. It never
  // writes `closed`, so a backend that is gone can leave the way open for every later replay.
  alignas(runtime::kContendedAlignment) std::atomic<std::uint32_t> done{0};
  std::atomic<std::uint32_t> closed{0};

  // These are for an area that graphs share. The CPU clears `vacated` when it starts a round, and the stream copies
  // `one` to it when it has taken the output.
  alignas(runtime::kContendedAlignment) std::atomic<std::uint8_t> vacated{1};
  std::uint8_t one = 1;
};

// Offsets in a staging area. Behind the flags come two equal halves, one for the output and one for the inputs, so new
// inputs never overwrite NaN that was left in the output.
struct StagingLayout {
  // The bytes of a half that fits the request, with any type of ids and weights, and with or without a mask. If the
  // request defers experts, the half also fits their f32 sum, and the next call whatever its types.
  static std::size_t half_bytes(const Request& request);

  StagingLayout(const Request& request, std::size_t half);

  std::size_t output;
  std::size_t hidden_states;
  std::size_t expert_ids;
  std::size_t router_weights;
  std::size_t skipped_experts;
};

class StagingArea {
 public:
  // `memory` has room for the flags and two halves. The area does not own it.
  StagingArea(Link& link, std::byte* memory, DeviceAddress address, std::size_t half);

  // These functions are for the threads that enqueue, one at a time.

  // Allocates what the workers will need for the request.
  void prepare_for(const Request& request);

  [[nodiscard]] std::byte* memory() const { return memory_; }
  [[nodiscard]] DeviceAddress address() const { return address_; }
  [[nodiscard]] std::size_t half() const { return half_; }

  // These are for the workers and the driver's threads. A null engine is one that has been shut down.

  [[nodiscard]] Link& link() const { return link_; }

  // Starts the round whose flag is up, and returns whether one of the announced rounds is now dealt with.
  bool answer(moe::Engine& engine) noexcept;

  // A graph that shares the area calls this before its stream touches it, with the number of its rounds here. If
  // another graph is still using the area, their data would mix. The area is then abandoned: it runs no more rounds,
  // lets every wait pass and gives NaN, for good.
  void admit_graph(moe::Engine& engine, int rounds) noexcept;
  [[nodiscard]] bool is_abandoned() const { return is_abandoned_.load(); }

  void start(moe::Engine* engine, const Request& request) noexcept;
  void wait(moe::Engine* engine) const noexcept;

  // Lets every wait on the flags pass, now and later, after the backend has shut down. `spoil` fills the output with
  // NaN, for a stream that may still expect a result.
  void close(bool spoil) noexcept;

  [[nodiscard]] bool at_rest() const { return round_.done() && deferred_.done(); }

  // This belongs to the WatchList.
  struct {
    std::atomic<int> announced{0};  // So many rounds have been announced and have not started.
    StagingArea* next = nullptr;
  } watch;

 private:
  // Computes a request's deferred experts, or else all its others. It sets itself up in its first phase, because only
  // then are the area's earlier jobs over.
  class RoundJob final : public runtime::Job {
   public:
    RoundJob(StagingArea& area, bool is_deferred) : area_(area), is_deferred_(is_deferred) {}

    [[nodiscard]] const char* name() const override { return is_deferred_ ? "deferred call" : "stream call"; }
    [[nodiscard]] runtime::Trace::Subject subject() const override {
      return forward_ ? forward_->subject() : Job::subject();
    }
    bool next_phase(runtime::Phase& phase) override;
    void run_tile(runtime::TileId tile) override { forward_->run_tile(tile); }
    void on_end(const std::exception_ptr& error) noexcept override;

    moe::Engine* engine = nullptr;
    Request request;
    std::shared_ptr<const moe::LoadedLayer> layer;
    std::optional<moe::Residency::View> view;  // A deferred job must split the same experts as its round.

   private:
    StagingArea& area_;
    bool is_deferred_;
    std::optional<moe::ForwardJob> forward_;
  };

  [[nodiscard]] Flags& flags() const { return *reinterpret_cast<Flags*>(memory_); }
  [[nodiscard]] Batch batch_in(std::byte* base, const Request& request) const;
  [[nodiscard]] float* deferred_sum() { return reinterpret_cast<float*>(deferred_copy_.data() + sizeof(Flags)); }
  void defer();
  void finish_round(std::exception_ptr error) noexcept;
  void spoil_output(std::size_t bytes) noexcept;

  Link& link_;
  std::byte* memory_;
  DeviceAddress address_;
  std::size_t half_;

  std::mutex admission_mutex_;  // A round either starts before the area is abandoned, or never.
  int admitted_rounds_ = 0;     // So many rounds of the graph that was admitted last have not started.
  std::atomic<bool> is_abandoned_{false};

  RoundJob round_{*this, false};
  RoundJob deferred_{*this, true};
  std::vector<std::byte> deferred_copy_;  // The deferred job reads this, since the stream reuses the area meanwhile.
  bool has_deferred_sum_ = false;
};

}  // namespace hostmoe::cuda
