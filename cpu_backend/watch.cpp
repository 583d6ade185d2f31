#include "cpu_backend/watch.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <system_error>

#include "hostmoe/error.hpp"

namespace hostmoe {
namespace {

// A pipe's thread is ended by pthread_cancel, the one thing that wakes it whatever has become of the pipe or its
// reader. That can strike only within such a call.
template <class SystemCall>
auto cancellable(SystemCall call) {
  pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, nullptr);
  const auto result = call();
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
  return result;
}

nlohmann::ordered_json as_json(const Counters& counters) {
  return {{"calls", counters.calls},
          {"tokens", counters.tokens},
          {"bytes_read", counters.bytes_read},
          {"queued_ns", counters.queued_ns},
          {"computing_ns", counters.computing_ns}};
}

std::string counters_of(const moe::Engine& engine) {
  const Counters total = engine.counters();
  nlohmann::ordered_json json = as_json(total);
  json["sleeps"] = total.sleeps;
  json["wake_ups"] = total.wake_ups;
  json["layers"] = nlohmann::ordered_json::array();
  for (const Counters& layer : engine.layer_counters()) json["layers"].push_back(as_json(layer));
  return json.dump() + '\n';
}

std::string trace_a_second(runtime::Trace& trace) {
  trace.start();
  cancellable([] { return sleep(1); });  // NOLINT(concurrency-mt-unsafe): on Linux it uses no signal
  return trace.stop();
}

}  // namespace

std::unique_ptr<Watch> Watch::if_asked_for(moe::Engine& engine) {
  static std::atomic<int> backends{0};
  const char* folder = std::getenv("HOSTMOE_WATCH");  // NOLINT(concurrency-mt-unsafe): nothing here sets any
  if (folder == nullptr || *folder == '\0') return nullptr;
  const int earlier = backends.fetch_add(1);
  return std::make_unique<Watch>(
      engine, std::filesystem::absolute(folder),
      fmt::format(earlier == 0 ? fmt::runtime("-{}.json") : fmt::runtime("-{}-{}.json"), getpid(), earlier));
}

Watch::Watch(moe::Engine& engine, const std::filesystem::path& folder, const std::string& suffix)
    : counters_(folder / ("counters" + suffix), [&engine] { return counters_of(engine); }),
      trace_(folder / ("trace" + suffix), [&engine] { return trace_a_second(engine.pool().trace()); }) {}

Watch::Pipe::Pipe(std::filesystem::path path, std::function<std::string()> answer)
    : path_(std::move(path)), answer_(std::move(answer)) {
  if (!renew()) {
    throw Error(ErrorKind::invalid_argument, fmt::format("HOSTMOE_WATCH: cannot make the pipe {}: {}", path_.string(),
                                                         std::generic_category().message(errno)));
  }
  const runtime::SignalsBlocked blocked;  // A reader that leaves early raises SIGPIPE.
  thread_ = std::thread([this] {
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
    pthread_setname_np(pthread_self(), "hostmoe-watch");
    serve();
  });
}

Watch::Pipe::~Pipe() {
  pthread_cancel(thread_.native_handle());
  thread_.join();
  unlink(path_.c_str());
}

// Each reader gets a pipe of its own. On the same one, the next answer could begin before it has seen the end.
bool Watch::Pipe::renew() const {
  const std::filesystem::path fresh = path_.parent_path() / fmt::format(".{}", path_.filename().string());
  unlink(fresh.c_str());
  return mkfifo(fresh.c_str(), S_IRUSR | S_IWUSR) == 0 && rename(fresh.c_str(), path_.c_str()) == 0;
}

void Watch::Pipe::serve() const {
  for (bool is_there = true; is_there;) {
    const int pipe = cancellable([this] { return open(path_.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW); });
    if (pipe < 0) return;
    const std::unique_ptr<const int, void (*)(const int*)> closer(&pipe, [](const int* open) { close(*open); });
    try {
      is_there = renew();
      const std::string answer = answer_();
      for (std::string_view rest = answer; !rest.empty();) {
        const ssize_t written = cancellable([&] { return write(pipe, rest.data(), rest.size()); });
        rest.remove_prefix(written > 0 ? written : rest.size());
      }
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
      // The reader gets nothing, and may ask again.
    }
  }
}

}  // namespace hostmoe
