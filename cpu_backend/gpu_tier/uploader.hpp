// Sends experts to the GPU on a thread and a stream of its own. The workers write them into a small ring of pinned
// memory, one segment while another is being copied, so the weights are neither pinned nor held twice.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu_backend/gpu_tier/context.hpp"
#include "cpu_backend/gpu_tier/frame.hpp"

namespace hostmoe::gpu_tier {

struct Shipment {
  const TierLayer* layer = nullptr;
  Bank bank{};
  std::vector<Move> moves{};
};

struct Order {
  std::vector<Shipment> shipments{};
  cuda::Handle after = nullptr;    // No copy begins before this event, after which nothing reads the frames.
  cuda::Handle arrived = nullptr;  // This event is recorded behind the last copy.
  bool background = false;         // The workers' calls overtake the writing.
};

// It is ready once `arrived` has been recorded, and then gives the order's error or null. The error is its value, so
// that the uploader's thread keeps no share in it.
using Receipt = std::future<std::exception_ptr>;

class Uploader {
 public:
  Uploader(const Context& context, moe::Engine& engine, std::size_t largest_frame);
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;
  ~Uploader();

  // Orders are carried out one after another.
  [[nodiscard]] Receipt send(Order order);

  // For how long the workers have been writing, in all.
  [[nodiscard]] std::chrono::duration<double> writing_time() const { return writing_time_.load(); }

 private:
  struct Segment {
    std::shared_ptr<std::byte> memory;
    Context::Owned copied;
  };

  void serve();
  void carry_out(const Order& order);
  void send_segment(const Shipment& shipment, std::span<const Move> moves, bool background);

  const Context& context_;
  moe::Engine& engine_;
  std::size_t segment_bytes_;
  Context::Owned stream_;
  std::vector<Segment> ring_;
  std::size_t next_segment_ = 0;
  std::atomic<std::chrono::duration<double>> writing_time_{};

  std::mutex mutex_;
  std::condition_variable has_news_;
  std::deque<std::packaged_task<std::exception_ptr()>> orders_;
  bool is_ending_ = false;
  std::thread thread_;
};

}  // namespace hostmoe::gpu_tier
