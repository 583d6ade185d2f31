// A staging area in pinned memory, and the CPU's side of the rounds that go through it: one chunk in, one chunk out,
// one round at a time. It makes no CUDA call, so nothing that the driver holds can keep it from releasing a stream.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "cpu_backend/cuda/driver.hpp"
#include "cpu_backend/cuda/link.hpp"
#include "cpu_backend/moe/forward_job.hpp"

namespace hostmoe::cuda {

class Slot;

// What a round computes. A graph replays a fixed pointer to it, so it never changes or moves.
struct Request {
  Slot* slot = nullptr;
  std::weak_ptr<const moe::PackedLayer> layer;
  int tokens = 0;
  int top_k = 0;
  int hidden_size = 0;
  int experts = 0;
  bool has_mask = false;  // Batch::skipped_experts
  DType hidden_type{};
  DType id_type{};
  DType weight_type{};
  DType output_type{};
  int deferred_experts = 0;
  bool adds_deferred = false;  // the sum that the slot's previous round deferred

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
};

// Offsets in a staging area. The output has a half to itself, so NaN that is left there stays.
struct StagingLayout {
  // The bytes of a half that fits the request, whatever its element types and with or without a mask.
  static std::size_t half_bytes(const Request& request);

  StagingLayout(const Request& request, std::size_t half);

  std::size_t output;
  std::size_t hidden_states;
  std::size_t expert_ids;
  std::size_t router_weights;
  std::size_t skipped_experts;
};

class Slot {
 public:
  // `memory` has room for the flags and two halves. The slot does not own it.
  Slot(Link& link, std::byte* memory, DeviceAddress address, std::size_t half);

  // For the threads that enqueue, one at a time.

  // The lasting copy of a request. It allocates only the first time that it sees one.
  const Request& remember(const Request& request);
  void forget_requests() { requests_.clear(); }  // only when no stream or graph refers to the slot

  [[nodiscard]] std::byte* memory() const { return memory_; }
  [[nodiscard]] DeviceAddress address() const { return address_; }
  [[nodiscard]] std::size_t half() const { return half_; }

  // For the workers and the driver's threads. A null engine is one that has been shut down.

  [[nodiscard]] Link& link() const { return link_; }

  // Starts the round whose flag is up, if there is one.
  bool answer(moe::Engine& engine) noexcept;

  void start(moe::Engine* engine, const Request& request) noexcept;
  void wait(moe::Engine* engine) const noexcept;

  // After shutdown: lets every wait on the flags pass, now and later. `spoil` says that one may want a result.
  void close(bool spoil) noexcept;

  [[nodiscard]] std::uint64_t rounds_started() const { return rounds_started_.load(); }
  [[nodiscard]] bool at_rest() const { return round_.done() && deferred_.done(); }

 private:
  // One side of a request's experts. It is set up in its first phase, when the slot's earlier jobs are over.
  class Part final : public runtime::Job {
   public:
    Part(Slot& slot, bool is_deferred) : slot_(slot), is_deferred_(is_deferred) {}

    bool next_phase(runtime::Phase& phase) override;
    void run_tile(runtime::TileId tile) override { forward_->run_tile(tile); }
    void on_end(const std::exception_ptr& error) noexcept override;

    moe::Engine* engine = nullptr;
    Request request;
    std::shared_ptr<const moe::PackedLayer> layer;

   private:
    Slot& slot_;
    bool is_deferred_;
    std::optional<moe::ForwardJob> forward_;
  };

  [[nodiscard]] Flags& flags() const { return *reinterpret_cast<Flags*>(memory_); }
  [[nodiscard]] Batch batch_in(std::byte* area, const Request& request) const;
  [[nodiscard]] float* deferred_sum() { return reinterpret_cast<float*>(deferred_area_.data() + sizeof(Flags)); }
  void defer();
  void finish_round(std::exception_ptr error) noexcept;
  void spoil_output(std::size_t bytes) noexcept;

  Link& link_;
  std::byte* memory_;
  DeviceAddress address_;
  std::size_t half_;
  std::set<Request> requests_;
  std::atomic<std::uint64_t> rounds_started_{0};

  Part round_{*this, false};
  Part deferred_{*this, true};
  std::vector<std::byte> deferred_area_;  // laid out like the staging area, which the stream reuses meanwhile
  bool has_deferred_sum_ = false;
};

}  // namespace hostmoe::cuda
