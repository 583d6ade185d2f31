#include "cli/plan_report.hpp"

#include <fmt/ranges.h>

#include <cmath>
#include <map>

#include "bench/layer/held_formats.hpp"
#include "cli/json.hpp"
#include "cli/sizes.hpp"
#include "settings/table.hpp"

namespace hostmoe::cli {
namespace {

using advice::Basis;

double rest_bytes(const checkpoint::Backbone& backbone) {
  return backbone.bytes + backbone.embedding_bytes + backbone.table_bytes;
}

double extra_bytes_in(const PlanReport& report) {
  double bytes = 0;
  for (const advice::Holding& holding : report.holdings) bytes += holding.extra_bytes;
  return bytes;
}

std::map<std::string_view, int> layers_by_layout(const PlanReport& report) {
  std::map<std::string_view, int> layers;
  for (const advice::Holding& holding : report.holdings) layers[settings::name_of(holding.layout)] += holding.layers;
  return layers;
}

// Many files mix a dozen combinations, so this names that of the most layers.
std::string formats_in(const PlanReport& report) {
  const advice::Survey& survey = report.subject.survey;
  const auto& commonest = *std::ranges::max_element(survey.groups, {}, &advice::LayerGroup::count);
  const std::string formats = bench::formats_of(commonest.experts, report.options);
  const auto is_other = [&](const advice::LayerGroup& group) {
    return bench::formats_of(group.experts, report.options) != formats;
  };
  return formats + (std::ranges::any_of(survey.groups, is_other) ? " and others" : "");
}

// An estimate is given two digits.
std::string rate_text(double rate) {
  const int digits = 1 - static_cast<int>(std::floor(std::log10(rate)));
  const double unit = std::pow(10.0, -digits);
  return fmt::format("{:.{}f}", std::round(rate / unit) * unit, std::max(digits, 0));
}

void print_size(std::string_view what, double bytes, std::string_view remark) {
  fmt::print("  {:<9}{:>10}  {}\n", what, size_text(bytes), remark);
}

void print_model(const PlanReport& report) {
  const advice::Subject& subject = report.subject;
  const advice::Survey& survey = subject.survey;
  const bool is_exact = !subject.path.empty() && subject.basis != Basis::settings;
  fmt::print("{}{}\n", report.name, subject.basis == Basis::settings ? ", from its config alone" : "");
  print_size("experts", survey.bytes(),
             fmt::format("{} layers of {}, top-{}, in {}{}", survey.layers(), survey.groups.front().experts.count,
                         survey.top_k.value_or(1), formats_in(report),
                         survey.bytes() < survey.stored() ? ", rounded from " + size_text(survey.stored()) : ""));
  print_size("the rest", rest_bytes(subject.backbone),
             fmt::format("attention, shared experts and embeddings{}", is_exact ? "" : " (estimated)"));
  print_size("context", report.fit.context_bytes, fmt::format("{} tokens (estimated)", report.fit.context));
}

void print_placement(const PlanReport& report) {
  const advice::Machine& machine = report.machine;
  const advice::Fit& fit = report.fit;
  fmt::print("\nWith {} of memory{}, {} and {} threads\n", size_text(machine.ram), report.described.ram ? "" : " free",
             machine.vram > 0
                 ? fmt::format("{}{} on the GPU", size_text(machine.vram), report.described.vram ? "" : " free")
             : report.described.vram ? "no GPU"
                                     : "no NVIDIA GPU (--vram describes any other)",
             machine.cores);
  if (machine.vram > 0) {
    std::string what =
        report.subject.is_gguf && fit.host_backbone > 0 ? "part of the rest" : "the rest and the context";
    if (fit.gpu_layers > 0) what += fmt::format(", and the experts of {} layers", fit.gpu_layers);
    if (fit.gpu_cache > 0) what += fmt::format("; up to {} more can cache experts", size_text(fit.gpu_cache));
    print_size("GPU", fit.gpu_backbone + fit.gpu_experts, what);
  }
  std::vector<std::string> parts;
  for (const auto& [layout, layers] : layers_by_layout(report))
    parts.push_back(fmt::format("{} layers {}", layers, layout == "in_place" ? "in place" : layout));
  std::string what = parts.empty() ? "no experts" : fmt::format("the experts of {}", fmt::join(parts, " and "));
  if (const double extra = extra_bytes_in(report); extra > 0) what += fmt::format(", for {} more", size_text(extra));
  if (fit.host_backbone > 0) what += fmt::format("; {} of the rest and the context", size_text(fit.host_backbone));
  print_size("memory", fit.host_experts + fit.host_backbone + extra_bytes_in(report), what);
}

void print_verdict(const PlanReport& report) {
  const advice::Fit& fit = report.fit;
  if (fit.fits_on_gpu_alone) {
    fmt::print("It fits on the GPU alone, so your runtime is at its fastest without hostmoe.\n");
  } else if (fit.fits) {
    fmt::print("It fits{}.\n",
               fit.host_spare < report.machine.ram / 25 ? ", but leaves other programs little room" : "");
  } else if (fit.gpu_is_too_small) {
    fmt::print("It does not fit: the GPU must hold the rest, the context and the runtime's own buffers.\n");
  } else {
    fmt::print("It does not fit: {} too much{}.\n", size_text(-fit.host_spare),
               fit.can_run ? ", which is read from disk" : "");
  }
  if (fit.fits) return;
  fmt::print("{}\n", report.alternatives.empty() ? "No smaller format fits either." : "\nThese smaller formats fit");
  for (const auto& [format, bytes, bits] : report.alternatives) {
    print_size(format_name(format), bytes,
               bits != 0 ? fmt::format("these files, rounded as they load: plan again with --quantize {}", bits)
                         : fmt::format("a GGUF file: plan again with --format {}", format_name(format)));
  }
}

void print_rates(const PlanReport& report, const advice::Rates& rates) {
  const advice::Machine& machine = report.machine;
  fmt::print("\nEstimated tokens a second{}, while the context is short\n", report.fit.fits ? "" : " from disk");
  fmt::print("  decoding{:>11}{}\n", rate_text(rates.decoding),
             rates.experts_alone
                 ? fmt::format("  the CPU's experts alone, in memory, allow {}", rate_text(*rates.experts_alone))
                 : "");
  fmt::print(
      "  prompts{:>12}{}\n", rate_text(rates.prompts),
      rates.streamed_from ? fmt::format("  in chunks of {} tokens, whose experts go to the GPU", rates.chunk) : "");
  std::vector<std::string> assumed;
  if (machine.memory_rate) assumed.push_back(fmt::format("memory that gives {:.0f} GB/s", *machine.memory_rate / 1e9));
  if (machine.vram > 0) {
    assumed.push_back(fmt::format("a GPU with {:.0f} GB/s and {:.0f} TFLOP/s on a link of {:.0f} GB/s",
                                  advice::kGpuMemoryRate / 1e9, advice::kGpuOperationRate / 1e12,
                                  advice::kLinkRate / 1e9));
  }
  if (!report.fit.fits) {
    assumed.push_back(fmt::format("even routing, and a disk with {:.1f} GB/s{}",
                                  report.measured_disk_rate.value_or(advice::kDiskRate) / 1e9,
                                  report.measured_disk_rate ? ", as measured" : ""));
  }
  fmt::print("  The experts were timed on this CPU ({}){}.\n", report.isa,
             machine.time_scale != 1 ? fmt::format(", and scaled to {} cores", machine.cores) : "");
  if (!assumed.empty()) fmt::print("  It assumes {}.\n", fmt::join(assumed, "; "));
}

void print_commands(const PlanReport& report) {
  const advice::Subject& subject = report.subject;
  if (subject.family == nullptr && subject.basis != Basis::preset)
    fmt::print("\nhostmoe does not know this architecture, and relies on the runtime for its activation.\n");
  fmt::print("\nTo run it{}\n", subject.path.empty()
                                    ? fmt::format(", with your file in place of {}", advice::kPlaceholder)
                                : report.fit.fits ? ""
                                                  : " from disk");
  for (const advice::Command& command : report.commands) fmt::print("  {}\n", command.line);
}

Json whole_number(double bytes) { return static_cast<std::uint64_t>(std::min(bytes, 0x1p63)); }

}  // namespace

void print_plan_text(const PlanReport& report) {
  print_model(report);
  print_placement(report);
  print_verdict(report);
  if (report.rates) print_rates(report, *report.rates);
  if (!report.commands.empty()) print_commands(report);
}

void print_plan_json(const PlanReport& report) {
  constexpr std::array kBases = {"files", "headers", "settings", "preset"};
  const advice::Subject& subject = report.subject;
  const advice::Fit& fit = report.fit;
  Json alternatives = Json::array();
  for (const auto& [format, bytes, bits] : report.alternatives) {
    alternatives.push_back({{"format", format_name(format)},
                            {"expert_bytes", whole_number(bytes)},
                            {"quantize", bits ? Json(bits) : Json()}});
  }
  Json commands = Json::object();
  for (const advice::Command& command : report.commands) commands[std::string(command.runtime)] = command.line;
  Json layouts = Json::object();
  for (const auto& [layout, layers] : layers_by_layout(report)) layouts[std::string(layout)] = layers;
  Json estimates;
  if (report.rates) {
    estimates = {{"decode_tokens_per_s", report.rates->decoding},
                 {"prompt_tokens_per_s", report.rates->prompts},
                 {"experts_tokens_per_s", or_null(report.rates->experts_alone)},
                 {"from_disk", !fit.fits}};
  }
  print_json({{"model", report.name},
              {"basis", kBases.at(static_cast<std::size_t>(subject.basis))},
              {"layers", subject.survey.layers()},
              {"format", formats_in(report)},
              {"expert_bytes", whole_number(subject.survey.bytes())},
              {"other_bytes", whole_number(rest_bytes(subject.backbone))},
              {"context", fit.context},
              {"context_bytes", whole_number(fit.context_bytes)},
              {"ram_bytes", whole_number(report.machine.ram)},
              {"vram_bytes", whole_number(report.machine.vram)},
              {"gpu",
               {{"bytes", whole_number(fit.gpu_backbone + fit.gpu_experts)},
                {"expert_layers", fit.gpu_layers},
                {"cache_bytes", whole_number(fit.gpu_cache)}}},
              {"host",
               {{"bytes", whole_number(fit.host_experts + fit.host_backbone + extra_bytes_in(report))},
                {"extra_bytes", whole_number(extra_bytes_in(report))},
                {"layouts", layouts}}},
              {"threads", report.machine.cores},
              {"isa", report.isa},
              {"fits", fit.fits},
              {"fits_on_gpu_alone", fit.fits_on_gpu_alone},
              {"smaller_formats", alternatives},
              {"estimates", estimates},
              {"commands", commands}});
}

}  // namespace hostmoe::cli
