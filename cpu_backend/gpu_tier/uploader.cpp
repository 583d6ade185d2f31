#include "cpu_backend/gpu_tier/uploader.hpp"

#include <pthread.h>

#include <algorithm>

namespace hostmoe::gpu_tier {
namespace {

// A segment's copy takes a third of a millisecond at 25 GB/s, and the ring must keep the link busy while this thread
// wakes and the workers come. A larger ring would leave the L3 cache, and triple the traffic to memory.
constexpr std::size_t kSegmentBytes = 8 << 20;
constexpr int kSegments = 4;

}  // namespace

Uploader::Uploader(const Context& context, moe::Engine& engine, std::size_t largest_frame)
    : context_(context),
      engine_(engine),
      segment_bytes_(std::max(largest_frame, kSegmentBytes)),
      stream_(context.new_stream()) {
  ring_.reserve(kSegments);
  for (int i = 0; i < kSegments; ++i) ring_.push_back({context.new_pinned(segment_bytes_), context.new_event()});
  thread_ = std::thread(&Uploader::serve, this);
}

Uploader::~Uploader() {
  {
    const std::lock_guard lock(mutex_);
    is_ending_ = true;
  }
  has_news_.notify_one();
  thread_.join();
}

Receipt Uploader::send(Order order) {
  std::packaged_task<std::exception_ptr()> task([this, order = std::move(order)] {
    try {
      carry_out(order);
    } catch (...) {
      return std::current_exception();
    }
    return std::exception_ptr();
  });
  Receipt sent = task.get_future();
  {
    const std::lock_guard lock(mutex_);
    orders_.push_back(std::move(task));
  }
  has_news_.notify_one();
  return sent;
}

void Uploader::serve() {
  pthread_setname_np(pthread_self(), "hostmoe upload");
  while (true) {
    std::unique_lock lock(mutex_);
    has_news_.wait(lock, [this] { return is_ending_ || !orders_.empty(); });
    if (orders_.empty()) return;
    std::packaged_task<std::exception_ptr()> order = std::move(orders_.front());
    orders_.pop_front();
    lock.unlock();
    order();
  }
}

void Uploader::carry_out(const Order& order) {
  const cuda::ContextScope scope = context_.enter();
  cuda::Driver& driver = context_.driver();
  driver.enqueue_wait(stream_.get(), order.after);
  try {
    for (const Shipment& shipment : order.shipments) {
      const std::size_t at_once = segment_bytes_ / shipment.layer->layout.bytes;
      for (std::span<const Move> left = shipment.moves; !left.empty();) {
        const std::size_t count = std::min(at_once, left.size());
        send_segment(shipment, left.first(count), order.background);
        left = left.subspan(count);
      }
    }
  } catch (...) {
    // Some copies may be under way. Whoever frees their memory must still be able to wait for them.
    for (const Segment& segment : ring_) driver.record(segment.copied.get(), stream_.get());
    driver.record(order.arrived, stream_.get());
    throw;
  }
  driver.record(order.arrived, stream_.get());
}

void Uploader::send_segment(const Shipment& shipment, std::span<const Move> moves, bool background) {
  cuda::Driver& driver = context_.driver();
  const Segment& segment = ring_[next_segment_++ % ring_.size()];
  driver.wait(segment.copied.get());

  const Bank written{segment.memory.get(), static_cast<int>(moves.size())};
  const auto start = std::chrono::steady_clock::now();
  write_frames(engine_, *shipment.layer, moves, written, background);
  writing_time_.store(writing_time() + (std::chrono::steady_clock::now() - start));

  // Experts whose frames follow each other share one copy for each array.
  for (int first = 0, end = 1; first < written.frames; first = end++) {
    while (end < written.frames && moves[end].frame == moves[end - 1].frame + 1) ++end;
    for (const FrameArray& array : arrays_of(shipment.layer->layout)) {
      if (array.bytes == 0) continue;
      driver.enqueue_transfer(stream_.get(), shipment.bank.at(array, moves[first].frame), written.at(array, first),
                              (end - first) * array.bytes);
    }
  }
  driver.record(segment.copied.get(), stream_.get());
}

}  // namespace hostmoe::gpu_tier
