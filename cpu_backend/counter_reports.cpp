#include "cpu_backend/counter_reports.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <vector>

namespace hostmoe {
namespace {

using Json = nlohmann::ordered_json;
using moe::LayerReading;
using moe::Reading;

// Each of these also has the values of those before it.
enum class Detail { backend, each_layer, each_load };

struct Row {
  std::string_view key;     // This is for JSON.
  std::string_view metric;  // This is for Prometheus, which gets seconds where JSON has nanoseconds.
  std::string_view help;
  Detail detail;
  std::uint64_t Counters::*counter = nullptr;
  std::uint64_t GpuTierCounters::*gpu_counter = nullptr;  // A row has this or the other.

  [[nodiscard]] std::uint64_t value_in(const Reading& reading) const {
    return counter != nullptr ? reading.all.*counter : reading.gpu.*gpu_counter;
  }
};

constexpr Row kRows[] = {
    {"calls", "calls", "Calls that have ended, failed ones included.", Detail::each_load, &Counters::calls},
    {"tokens", "tokens", "Tokens in calls. A token counts once in each layer.", Detail::each_load, &Counters::tokens},
    {"bytes_read", "read_bytes", "Bytes of weights that calls have read.", Detail::each_load, &Counters::bytes_read},
    {"queued_ns", "queued_seconds", "Time from the submission of calls to their start.", Detail::each_load,
     &Counters::queued_ns},
    {"computing_ns", "computing_seconds", "Time from the start of calls to their end.", Detail::each_load,
     &Counters::computing_ns},
    {"look_ahead_calls", "look_ahead_calls", "Calls whose experts were guessed in time to be read ahead.",
     Detail::each_layer, &Counters::look_ahead_calls},
    {"look_ahead_guesses", "look_ahead_guesses", "Experts that were guessed for those calls.", Detail::each_layer,
     &Counters::look_ahead_guesses},
    {"look_ahead_hits", "look_ahead_hits", "Guessed experts that the calls then used.", Detail::each_layer,
     &Counters::look_ahead_hits},
    {"sleeps", "sleeps", "Times that a worker has gone to sleep.", Detail::backend, &Counters::sleeps},
    {"wake_ups", "wake_ups", "Times that a worker has been woken.", Detail::backend, &Counters::wake_ups},
    {"look_ahead_bytes", "look_ahead_bytes", "Bytes of weights that were read ahead.", Detail::backend,
     &Counters::look_ahead_bytes},
    {"look_ahead_pauses", "look_ahead_pauses", "Trials which found that reading ahead does not pay.", Detail::backend,
     &Counters::look_ahead_pauses},
    {"gpu_slots", "gpu_slots", "Choices of an expert in layers that have a cache on the GPU.", Detail::each_layer,
     nullptr, &GpuTierCounters::slots},
    {"gpu_cache_hits", "gpu_cache_hits", "Choices of an expert that was in the GPU's cache.", Detail::each_layer,
     nullptr, &GpuTierCounters::cache_hits},
    {"gpu_streamed_experts", "gpu_streamed_experts", "Experts that were sent to the GPU for prompts.",
     Detail::each_layer, nullptr, &GpuTierCounters::streamed_experts},
    {"gpu_cache_uploads", "gpu_cache_uploads", "Experts that were put into the GPU's cache.", Detail::backend, nullptr,
     &GpuTierCounters::cache_uploads},
    {"gpu_failed_uploads", "gpu_failed_uploads", "Experts that failed to reach the GPU's cache.", Detail::backend,
     nullptr, &GpuTierCounters::failed_uploads},
};

constexpr std::pair<std::string_view, Counters Reading::*> kLoads[] = {{"decoding", &Reading::decoding},
                                                                       {"prompts", &Reading::prompts}};

constexpr double kNanosecondsPerSecond = 1e9;

// It is null while there is nothing to divide by.
Json ratio(std::uint64_t part, std::uint64_t whole, double scale = 1) {
  return whole == 0 ? Json() : Json(scale * static_cast<double>(part) / static_cast<double>(whole));
}

void add_counters(Json& json, const Reading& reading, Detail least_detail) {
  for (const Row& row : kRows) {
    if (row.detail >= least_detail) json[std::string(row.key)] = row.value_in(reading);
  }
  json["look_ahead_hit_rate"] = ratio(reading.all.look_ahead_hits, reading.all.look_ahead_guesses);
  json["gpu_cache_hit_rate"] = ratio(reading.gpu.cache_hits, reading.gpu.slots);
  for (const auto& [load, counters] : kLoads) {
    for (const Row& row : kRows) {
      if (row.detail == Detail::each_load)
        json[std::string(load)][std::string(row.key)] = reading.*counters.*row.counter;
    }
  }
  json["decoding"]["gb_per_second"] = ratio(reading.decoding.bytes_read, reading.decoding.computing_ns);
}

// The rate at which a prompt gets through all of these layers. They should all have seen the same tokens, but llama.cpp
// gives its last layer fewer, and the Matrices of down get one for each slot. The median is not misled by either.
Json prompt_rate(std::span<const LayerReading> layers) {
  std::vector<std::uint64_t> tokens;
  std::uint64_t nanoseconds = 0;
  for (const LayerReading& layer : layers) {
    if (layer.reading.prompts.tokens > 0) tokens.push_back(layer.reading.prompts.tokens);
    nanoseconds += layer.reading.prompts.computing_ns;
  }
  if (tokens.empty()) return {};
  std::ranges::sort(tokens);
  return ratio(tokens[(tokens.size() - 1) / 2], nanoseconds, kNanosecondsPerSecond);
}

std::string as_label(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '\\' || letter == '"' || letter == '\n') escaped += '\\';
    escaped += letter == '\n' ? 'n' : letter;
  }
  return escaped;
}

struct Labelled {
  std::string labels;
  const Reading* reading;
};

void add_metric(std::string& text, std::string_view prefix, const Row& row, std::span<const Labelled> sources) {
  const std::string name = fmt::format("{}_{}_total", prefix, row.metric);
  const auto out = std::back_inserter(text);
  const auto in_base_units = [&](std::uint64_t value) {
    return row.key.ends_with("_ns") ? fmt::to_string(static_cast<double>(value) / kNanosecondsPerSecond)
                                    : fmt::to_string(value);
  };
  fmt::format_to(out, "# HELP {0} {1}\n# TYPE {0} counter\n", name, row.help);
  for (const Labelled& source : sources) {
    if (row.detail != Detail::each_load) {
      fmt::format_to(out, "{}{{{}}} {}\n", name, source.labels, in_base_units(row.value_in(*source.reading)));
      continue;
    }
    for (const auto& [load, counters] : kLoads) {
      fmt::format_to(out, "{}{{{},load=\"{}\"}} {}\n", name, source.labels, load,
                     in_base_units(source.reading->*counters.*row.counter));
    }
  }
}

}  // namespace

std::string json_report(const Reading& total, std::span<const LayerReading> layers) {
  Json json;
  add_counters(json, total, Detail::backend);
  json["prompts"]["tokens_per_second"] = prompt_rate(layers);
  json["layers"] = Json::array();
  for (const LayerReading& layer : layers) {
    Json entry = {{"name", layer.name.text},
                  {"model", layer.name.model.empty() ? Json() : Json(layer.name.model)},
                  {"layer", layer.name.number ? Json(*layer.name.number) : Json()}};
    add_counters(entry, layer.reading, Detail::each_layer);
    entry["prompts"]["tokens_per_second"] = prompt_rate({&layer, 1});
    json["layers"].push_back(std::move(entry));
  }
  return json.dump() + '\n';
}

// The layers' series have names of their own, so that the sum of a metric counts nothing twice.
std::string prometheus_report(const Reading& total, std::span<const LayerReading> layers, int process, int backend) {
  const Labelled whole{fmt::format(R"(pid="{}",backend="{}")", process, backend), &total};
  std::vector<Labelled> each_layer;
  for (const LayerReading& layer : layers) {
    const moe::LayerName& name = layer.name;
    each_layer.push_back({fmt::format(R"({},name="{}",model="{}",layer="{}")", whole.labels, as_label(name.text),
                                      as_label(name.model), name.number ? fmt::to_string(*name.number) : ""),
                          &layer.reading});
  }
  std::string text;
  for (const Row& row : kRows) {
    add_metric(text, "hostmoe", row, {&whole, 1});
    if (row.detail >= Detail::each_layer && !layers.empty()) add_metric(text, "hostmoe_layer", row, each_layer);
  }
  return text;
}

}  // namespace hostmoe
