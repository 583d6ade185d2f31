// Times what a server cares about: a token beside long work, cancelling, the counters, and writing experts out.
//
//   time_serving CHECKPOINT [TRACE]      All but the last, with the checkpoint's first layer. It can write a trace.
//   time_serving --write CHECKPOINT...   Writing experts out, beside memcpy.

#include <fstream>
#include <iostream>
#include <thread>

#include "base/errors.hpp"
#include "bench/layer/disk.hpp"
#include "bench/statistics.hpp"
#include "cpu_backend/moe/call/meter.hpp"
#include "hostmoe/hostmoe.hpp"
#include "topology/pages.hpp"

namespace hostmoe::bench {
namespace {

using namespace std::chrono_literals;

double milliseconds_for(auto action) { return 1e3 * seconds_for(action); }

class Server {
 public:
  explicit Server(const std::filesystem::path& path) : checkpoint_(Checkpoint::open(path)) {
    layer_.forward(background_);
    layer_.forward(prompt_.batch());
  }

  void time_tokens() {
    int left = 2000;
    report("alone", tokens_while([&] { return --left > 0; }));
    std::vector<double> beside_call;
    while (beside_call.size() < 2000) {
      const Future future = layer_.submit(background_);
      std::ranges::copy(tokens_while([&] { return !future.ready(); }), std::back_inserter(beside_call));
    }
    report("beside a background call", beside_call);
    std::vector<double> beside_load;
    const double read_before = bytes_read_from_storage();
    for (int round = 0; round < 20; ++round) {
      drop_from_page_cache(checkpoint_.files());
      std::atomic<bool> is_loading = true;
      const std::jthread loader([&] {
        const Layer loaded = backend_.load(experts());
        is_loading = false;
      });
      std::ranges::copy(tokens_while([&] { return is_loading.load(); }), std::back_inserter(beside_load));
    }
    report(fmt::format("beside cold loads of {:.1f} GB", (bytes_read_from_storage() - read_before) / 1e9), beside_load);
  }

  void time_long_calls() {
    std::vector<double> ratios(7);
    for (double& ratio : ratios) {
      const double usual = milliseconds_for([&] { layer_.forward(prompt_.batch()); });
      ratio = milliseconds_for([&] { layer_.forward(background_); }) / usual;
    }
    fmt::print("a long call takes {:.3f} times as long in the background\n", median(ratios));
    std::vector<double> waits(40);
    for (double& wait : waits) {
      Future future = layer_.submit(random_() % 2 == 0 ? background_ : prompt_.batch());
      std::this_thread::sleep_for(std::chrono::milliseconds(random_() % 1000));
      wait = milliseconds_for([&] {
        future.cancel();
        future = {};
      });
    }
    fmt::print("cancelling it takes {:.2f} ms, and at most {:.2f}\n", median(waits), std::ranges::max(waits));
  }

  void write_trace(const std::filesystem::path& path) {
    backend_.start_trace();
    Future future = layer_.submit(background_);
    std::this_thread::sleep_for(100ms);
    int left = 10;
    tokens_while([&] { return --left > 0; });
    future.cancel();
    future = {};
    std::ofstream(path) << backend_.stop_trace();
  }

 private:
  [[nodiscard]] Experts experts() const { return checkpoint_.experts(checkpoint_.layers().front()); }

  // A pause stands for the GPU's part of a layer.
  std::vector<double> tokens_while(auto goes_on) {
    std::vector<double> times;
    for (; goes_on(); std::this_thread::sleep_for(2ms)) {
      token_.reroute(random_);
      times.push_back(milliseconds_for([&] { layer_.forward(token_.batch()); }));
    }
    return times;
  }

  static void report(std::string_view circumstance, const std::vector<double>& times) {
    fmt::print("one token {}: median {:.2f} ms, p99 {:.2f} ms, of {}\n", circumstance, median(times),
               percentile(times, 99), times.size());
  }

  fixtures::Random random_{1};
  Checkpoint checkpoint_;
  Backend backend_;
  Layer layer_ = backend_.load(experts());
  fixtures::Shape shape_{layer_.hidden_size(), layer_.intermediate_size(), layer_.expert_count(),
                         checkpoint_.top_k().value_or(1)};
  fixtures::Workload token_{shape_, 1, random_};
  fixtures::Workload prompt_{shape_, 16'384, random_};
  Batch background_ = [this] {
    Batch batch = prompt_.batch();
    batch.background = true;
    return batch;
  }();
};

// Counting cannot be turned off, so this times all that it adds to a call. Two threads take turns, as workers would.
void time_counting() {
  constexpr int kCalls = 200'000;
  moe::Meter meter(std::make_shared<moe::Meter>(), {});
  std::atomic<int> turn = 0;
  const auto take_turns = [&](int first) {
    for (int call = first; call < kCalls; call += 2) {
      while (turn.load() != call) continue;
      const Clock::time_point start = Clock::now();
      meter.add(moe::Load::decoding,
                {.calls = 1, .computing_ns = static_cast<std::uint64_t>((Clock::now() - start).count())});
      turn.store(call + 1);
    }
  };
  const double milliseconds = milliseconds_for([&] {
    const std::jthread other(take_turns, 1);
    take_turns(0);
  });
  fmt::print("counting a call takes under {:.0f} ns\n", milliseconds * 1e6 / kCalls);
}

// Both sides write one expert at a time into the same few buffers, as a runtime that feeds a GPU does.
void time_writing(const std::filesystem::path& path, Layout layout) {
  const Checkpoint checkpoint = Checkpoint::open(path);
  Backend backend;
  const Layer layer = backend.load(checkpoint.experts(checkpoint.layers().front()),
                                   {.layout = layout, .from_environment = {.layout = false}});
  std::vector<MatrixCopy> copies = {
      {.matrix = MatrixKind::gate}, {.matrix = MatrixKind::up}, {.matrix = MatrixKind::down}};
  std::size_t bytes = 0;
  for (const MatrixCopy& copy : copies) {
    const CopyBytes each = layer.copy_bytes(copy);
    bytes += each.codes + each.scales + each.zero_points;
  }
  constexpr int kBuffers = 2;
  const topology::Pages target(kBuffers * bytes);
  const topology::Pages source(layer.expert_count() * bytes);
  std::fill_n(source.data(), source.size(), std::byte{1});

  const auto write = [&](int expert) {
    std::byte* next = target.data() + expert % kBuffers * bytes;
    const auto take = [&](std::size_t size) { return std::span(std::exchange(next, next + size), size); };
    for (MatrixCopy& copy : copies) {
      const CopyBytes each = layer.copy_bytes(copy);
      copy = {expert, copy.matrix, take(each.codes), take(each.scales), take(each.zero_points)};
    }
    layer.write_experts(copies).wait();
  };
  const std::size_t workers = backend.info().workers.size();
  const auto copy_plainly = [&](int expert) {
    std::vector<TaskFuture<void>> shares;
    for (std::size_t share = bytes / workers, at = 0; shares.size() < workers; at += share) {
      shares.push_back(backend.queue().enqueue([&, at, share] {
        std::copy_n(source.data() + expert * bytes + at, share, target.data() + expert % kBuffers * bytes + at);
      }));
    }
    for (const TaskFuture<void>& share : shares) share.wait();
  };
  const auto rate_of = [&](auto action) {
    return 1e-6 * static_cast<double>(bytes) * layer.expert_count() / milliseconds_for([&] {
             for (int expert = 0; expert < layer.expert_count(); ++expert) action(expert);
           });
  };
  std::vector<double> rates;
  std::vector<double> shares;
  for (int round = 0; round < 9; ++round) shares.push_back(rates.emplace_back(rate_of(write)) / rate_of(copy_plainly));
  fmt::print("{} {}: {:.1f} GB/s, {:.0f}% of memcpy\n", path.filename().string(),
             layout == Layout::packed ? "packed" : "in place", median(rates), 100 * median(shares));
}

void run(std::span<char*> arguments) {
  if (arguments.empty()) throw other_error("name a checkpoint, or give --write and several");
  if (arguments[0] == std::string_view("--write")) {
    for (const char* path : arguments.subspan(1)) {
      for (const Layout layout : {Layout::packed, Layout::in_place}) time_writing(path, layout);
    }
    return;
  }
  time_counting();
  Server server(arguments[0]);
  server.time_tokens();
  server.time_long_calls();
  if (arguments.size() > 1) server.write_trace(arguments[1]);
}

}  // namespace
}  // namespace hostmoe::bench

int main(int count, char** arguments) try {
  hostmoe::bench::run(std::span(arguments, count).subspan(1));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
