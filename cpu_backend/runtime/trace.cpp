#include "cpu_backend/runtime/trace.hpp"

#include <fmt/format.h>

#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

namespace hostmoe::runtime {

void Trace::start() {
  constexpr std::size_t kMostSpans = 1 << 20;  // They take 48 MB here, and as JSON are as much as a browser opens.
  for (Track& track : tracks_) {
    std::vector<Span> room;
    room.reserve(kMostSpans / tracks_.size());
    const std::lock_guard lock(track.mutex);
    track.spans.swap(room);
  }
  is_on_.store(true);
}

void Trace::record(int track, const char* name, Clock::time_point start, Subject subject) noexcept {
  const Clock::time_point end = Clock::now();
  const std::lock_guard lock(tracks_[track].mutex);
  std::vector<Span>& spans = tracks_[track].spans;
  if (spans.size() < spans.capacity()) spans.push_back({name, start, end, std::move(subject)});
}

std::string Trace::stop() {
  is_on_.store(false);
  const auto microseconds = [](auto duration) { return std::chrono::duration<double, std::micro>(duration).count(); };
  std::string json = R"({"traceEvents":[{"ph":"M","pid":1,"name":"process_name","args":{"name":"hostmoe"}})";
  for (int index = 0; index < std::ssize(tracks_); ++index) {
    std::unique_lock lock(tracks_[index].mutex);
    const std::vector<Span> spans = std::exchange(tracks_[index].spans, {});
    lock.unlock();
    const std::string name = index == queue_track(true)        ? "background calls"
                             : index == queue_track(false)     ? "calls"
                             : index == queue_track(false) - 1 ? "caller"
                                                               : fmt::format("worker {}", index);
    const auto out = std::back_inserter(json);
    fmt::format_to(out, R"(,{{"ph":"M","pid":1,"tid":{},"name":"thread_name","args":{{"name":"{}"}}}})", index + 2,
                   name);
    for (const Span& span : spans) {
      fmt::format_to(out, R"(,{{"ph":"X","pid":1,"tid":{},"ts":{:.3f},"dur":{:.3f},)", index + 2,
                     microseconds(span.start.time_since_epoch()), microseconds(span.end - span.start));
      if (span.subject.name) {
        fmt::format_to(out, R"("cat":"{}","name":{},"args":{{"tokens":{}}}}})", span.name,
                       nlohmann::json(*span.subject.name).dump(), span.subject.tokens);
      } else {
        fmt::format_to(out, R"("name":"{}"}})", span.name);
      }
    }
  }
  return json + "]}\n";
}

}  // namespace hostmoe::runtime
