#include "advice/rates.hpp"

#include <algorithm>
#include <cmath>

namespace hostmoe::advice {
namespace {

// A layer's many small operations take about so long whatever its size, on a CPU, or on a GPU with the trip to ours.
constexpr double kLayerSeconds = 180e-6;

// On the CPU, a runtime's own kernels get about this share of the speed of ours.
constexpr double kRuntimesEfficiency = 0.5;

double weights_of_a_token(const Survey& survey, const LayerGroup& group) {
  const Experts& experts = group.experts;
  return (experts.activation.gated() ? 3.0 : 2.0) * experts.hidden_size * experts.intermediate_size *
         survey.used_in(group);
}

// These are the sizes that the commands, or the plug-ins, give a chunk.
int chunk_tokens(const Subject& subject, const Machine& machine) {
  if (subject.is_gguf) return machine.vram > 0 ? 2048 : 512;
  return machine.vram >= 20 * 0x1p30 ? 8192 : 2048;
}

}  // namespace

RouteTimes expert_seconds(const Survey& survey, std::span<const Holding> holdings, const Machine& machine,
                          LayerTimer& timer) {
  RouteTimes total;
  for (const Holding& holding : holdings) {
    const LayerGroup& group = *holding.group;
    const RouteTimes route = timer.time(group.experts, survey.used_in(group), holding.layout);
    const double reading = machine.memory_rate ? group.bytes() / group.experts.count / *machine.memory_rate : 0;
    const int routes = holding.layers * survey.used_in(group);
    total.decoding += routes * std::max(route.decoding * machine.time_scale, reading);
    total.prompt += routes * route.prompt * machine.time_scale;
  }
  return total;
}

double bytes_beyond_memory(double expert_bytes, double free) { return std::max(expert_bytes - free, 0.0); }

Rates estimate_rates(const Subject& subject, const Machine& machine, const Fit& fit, std::span<const Holding> holdings,
                     LayerTimer& timer, double disk_rate) {
  const Survey& survey = subject.survey;
  const checkpoint::Backbone& backbone = subject.backbone;
  const RouteTimes experts = expert_seconds(survey, holdings, machine, timer);
  double host_weights = 0;
  for (const Holding& holding : holdings) host_weights += holding.layers * weights_of_a_token(survey, *holding.group);
  double all_weights = 0;
  for (const LayerGroup& group : survey.groups) all_weights += group.count() * weights_of_a_token(survey, group);

  // A token's seconds outside those experts. What the CPU has of the backbone is priced by what the experts cost there.
  const double on_cpu = subject.is_gguf ? fit.host_backbone / std::max(fit.host_backbone + fit.gpu_backbone, 1.0)
                                        : static_cast<double>(machine.vram == 0);
  RouteTimes rest{.decoding = survey.layers() * kLayerSeconds};
  if (on_cpu > 0) {
    const double expert_bytes = fit.host_experts * survey.token_share();
    rest.decoding += on_cpu * backbone.bytes / expert_bytes * experts.decoding / kRuntimesEfficiency;
    rest.prompt = on_cpu * backbone.weights / host_weights * experts.prompt / kRuntimesEfficiency;
  }
  if (machine.vram > 0) {
    const double bytes = (1 - on_cpu) * backbone.bytes + fit.gpu_experts * survey.token_share();
    rest.decoding += bytes / kGpuMemoryRate;
    rest.prompt += 2 * ((1 - on_cpu) * backbone.weights + all_weights - host_weights) / kGpuOperationRate;
  }

  Rates rates{.chunk = chunk_tokens(subject, machine)};
  const double fetching = bytes_beyond_memory(fit.host_experts, machine.ram - fit.host_backbone) / disk_rate;
  rates.decoding = 1 / (experts.decoding + rest.decoding + fetching * survey.token_share());
  if (!holdings.empty()) rates.experts_alone = 1 / experts.decoding;

  // A chunk uses nearly all experts, so it pays once for reading them, or for sending them.
  double in_experts = std::max(rates.chunk * experts.prompt, experts.decoding / survey.token_share());
  const double sending = fit.host_experts / kLinkRate;
  const double on_gpu = 2 * host_weights / kGpuOperationRate;
  if (machine.vram > 0 && sending + rates.chunk * on_gpu < in_experts && on_gpu < experts.prompt) {
    rates.streamed_from = std::min(static_cast<int>(std::ceil(sending / (experts.prompt - on_gpu))), rates.chunk);
    in_experts = sending + rates.chunk * on_gpu;
  }
  rates.prompts = rates.chunk / (in_experts + rates.chunk * rest.prompt + fetching);
  return rates;
}

}  // namespace hostmoe::advice
