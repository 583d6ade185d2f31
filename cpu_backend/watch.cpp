#include "cpu_backend/watch.hpp"

#include <unistd.h>

#include <atomic>
#include <system_error>
#include <utility>

#include "base/errors.hpp"
#include "cpu_backend/counter_reports.hpp"
#include "cpu_backend/leased_file.hpp"
#include "settings/environment.hpp"

namespace hostmoe {
namespace {

using std::filesystem::perms;
constexpr perms kForOwner = perms::owner_read | perms::owner_write;

// A collector usually runs as a user of its own. The folder's permissions still say who gets as far as the file.
constexpr perms kForCollectors = kForOwner | perms::group_read | perms::others_read;

std::string file_name(std::string_view kind, int backend, std::string_view extension) {
  return fmt::format("{}-{}{}.{}", kind, getpid(), backend == 0 ? "" : fmt::format("-{}", backend), extension);
}

}  // namespace

std::unique_ptr<Watch> Watch::if_asked_for(moe::Engine& engine) {
  static std::atomic<int> backends{0};
  const std::optional<std::string> folder = settings::read("HOSTMOE_WATCH");
  if (!folder) return nullptr;
  return std::make_unique<Watch>(engine, std::filesystem::absolute(*folder), backends.fetch_add(1));
}

Watch::Watch(moe::Engine& engine, const std::filesystem::path& folder, int backend)
    : counters_(folder / file_name("counters", backend, "json"), kForOwner,
                [&engine](Offer& /*offer*/) { return json_report(engine.reading(), engine.meters().read_layers()); }),
      metrics_(folder / file_name("metrics", backend, "prom"), kForCollectors,
               [&engine, backend](Offer& /*offer*/) {
                 return prometheus_report(engine.reading(), engine.meters().read_layers(), getpid(), backend);
               }),
      trace_(folder / file_name("trace", backend, "json"), kForOwner,
             [&engine](Offer& offer) { return trace_a_second(engine.pool().trace(), offer); }) {}

// The answer at shutdown is an empty trace: nobody may be reading, and the program may be recording one of its own.
std::string Watch::trace_a_second(runtime::Trace& trace, Offer& offer) {
  if (offer.is_ending()) return runtime::Trace(0).stop();
  trace.start();
  offer.sleep_unless_ending(std::chrono::seconds(1));
  return trace.stop();
}

Watch::Offer::Offer(std::filesystem::path path, perms permissions, std::function<std::string(Offer&)> answer)
    : path_(std::move(path)), permissions_(permissions), answer_(std::move(answer)) {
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
    offered = std::make_unique<LeasedFile>(path_, permissions_);
  } catch (...) {
    return started.set_exception(std::current_exception());
  }
  started.set_value();
  while (offered) {
    while (!is_ending() && !offered->has_reader()) LeasedFile::await_reader();
    const std::unique_ptr<LeasedFile> opened = std::exchange(offered, nullptr);
    try {
      if (!is_ending()) offered = std::make_unique<LeasedFile>(path_, permissions_);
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
