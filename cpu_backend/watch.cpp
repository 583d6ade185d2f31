#include "cpu_backend/watch.hpp"

#include <unistd.h>

#include <atomic>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "base/errors.hpp"
#include "cpu_backend/leased_file.hpp"
#include "settings/environment.hpp"

namespace hostmoe {
namespace {

nlohmann::ordered_json as_json(const Counters& counters) {
  return {{"calls", counters.calls},
          {"tokens", counters.tokens},
          {"bytes_read", counters.bytes_read},
          {"queued_ns", counters.queued_ns},
          {"computing_ns", counters.computing_ns},
          {"look_ahead_calls", counters.look_ahead_calls},
          {"look_ahead_guesses", counters.look_ahead_guesses},
          {"look_ahead_hits", counters.look_ahead_hits}};
}

std::string counters_of(const moe::Engine& engine) {
  const Counters total = engine.counters();
  nlohmann::ordered_json json = as_json(total);
  json["sleeps"] = total.sleeps;
  json["wake_ups"] = total.wake_ups;
  json["look_ahead_bytes"] = total.look_ahead_bytes;
  json["look_ahead_pauses"] = total.look_ahead_pauses;
  json["layers"] = nlohmann::ordered_json::array();
  for (const Counters& layer : engine.layer_counters()) json["layers"].push_back(as_json(layer));
  return json.dump() + '\n';
}

}  // namespace

std::unique_ptr<Watch> Watch::if_asked_for(moe::Engine& engine) {
  static std::atomic<int> backends{0};
  const std::optional<std::string> folder = settings::read("HOSTMOE_WATCH");
  if (!folder) return nullptr;
  const int earlier = backends.fetch_add(1);
  return std::make_unique<Watch>(
      engine, std::filesystem::absolute(*folder),
      fmt::format(earlier == 0 ? fmt::runtime("-{}.json") : fmt::runtime("-{}-{}.json"), getpid(), earlier));
}

Watch::Watch(moe::Engine& engine, const std::filesystem::path& folder, const std::string& suffix)
    : counters_(folder / ("counters" + suffix), [&engine](Offer& /*offer*/) { return counters_of(engine); }),
      trace_(folder / ("trace" + suffix),
             [&engine](Offer& offer) { return trace_a_second(engine.pool().trace(), offer); }) {}

// The answer at shutdown is an empty trace: nobody may be reading, and the program may be recording one of its own.
std::string Watch::trace_a_second(runtime::Trace& trace, Offer& offer) {
  if (offer.is_ending()) return runtime::Trace(0).stop();
  trace.start();
  offer.sleep_unless_ending(std::chrono::seconds(1));
  return trace.stop();
}

Watch::Offer::Offer(std::filesystem::path path, std::function<std::string(Offer&)> answer)
    : path_(std::move(path)), answer_(std::move(answer)) {
  const runtime::NoThreadCancel no_cancel;
  const runtime::SignalsBlocked blocked;
  std::promise<void> started;
  std::future<void> start = started.get_future();
  try {
    thread_ = std::thread([this, started = std::move(started)]() mutable { serve(started); });
    start.get();
  } catch (const std::exception& error) {
    if (thread_.joinable()) thread_.join();
    throw invalid_argument("HOSTMOE_WATCH: cannot offer {}: {}", path_.string(), error.what());
  }
}

Watch::Offer::~Offer() {
  is_ending_.store(true);
  ending_.notify_all();
  LeasedFile::wake(thread_.native_handle());
  thread_.join();
}

void Watch::Offer::sleep_unless_ending(std::chrono::seconds time) {
  ending_.sleep([this] { return is_ending(); }, runtime::Clock::now() + time);
}

// A file is written once, for all who have opened it by then, and a fresh one takes its name for later readers. The
// last is written too, since a reader may have found it and be about to open it.
void Watch::Offer::serve(std::promise<void>& started) {
  pthread_setname_np(pthread_self(), "hostmoe-watch");
  std::unique_ptr<LeasedFile> offered;
  try {
    offered = std::make_unique<LeasedFile>(path_);
  } catch (...) {
    return started.set_exception(std::current_exception());
  }
  started.set_value();
  while (offered) {
    while (!is_ending() && !offered->has_reader()) LeasedFile::await_reader();
    const std::unique_ptr<LeasedFile> opened = std::exchange(offered, nullptr);
    try {
      if (!is_ending()) offered = std::make_unique<LeasedFile>(path_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The folder has gone, or is full. This answer is the last.
    }
    if (!offered) unlink(path_.c_str());
    try {
      opened->write(answer_(*this));
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
      // The reader gets nothing, and may ask again.
    }
  }
}

}  // namespace hostmoe
