#include "advice/fit.hpp"

#include <algorithm>

namespace hostmoe::advice {
namespace {

constexpr int kLongestUsualContext = 32768;
constexpr int kShortestUsualContext = 4096;

// What the runtime itself takes of the GPU. llama.cpp leaves 1 GiB free, and its buffers for a long batch take about as
// much. vLLM and SGLang leave a tenth, and need more for their activations and graphs.
double gpu_reserve(const Subject& subject, double vram) { return subject.is_gguf ? 2e9 : 1.5e9 + vram / 10; }

// What it takes of the host's memory. A small machine would have a small model, which needs less.
double host_reserve(const Subject& subject, double ram) { return std::min(subject.is_gguf ? 1e9 : 5e9, ram / 20); }

// llama.cpp fills the GPU with whole layers of experts, after the backbone. It leaves embeddings and tables in the
// file, from which a token reads only some rows.
void place_as_llama_cpp(Fit& fit, const Subject& subject, double room) {
  const double backbone = subject.backbone.bytes + fit.context_bytes;
  fit.gpu_backbone = std::min(backbone, room);
  fit.host_backbone = backbone - fit.gpu_backbone;
  room -= fit.gpu_backbone;
  for (std::size_t index = 0; index < fit.host_layers.size(); ++index) {
    const auto bytes = static_cast<double>(subject.survey.groups[index].stored);
    const int moved = static_cast<int>(std::min<double>(room / bytes, fit.host_layers[index]));
    fit.host_layers[index] -= moved;
    fit.gpu_layers += moved;
    fit.gpu_experts += moved * bytes;
    room -= moved * bytes;
  }
  fit.fits_on_gpu_alone = std::ranges::max(fit.host_layers) == 0;
}

// In vLLM, SGLang and transformers all experts stay in host memory.
void place_as_pytorch(Fit& fit, const Subject& subject, double room, bool has_gpu) {
  const double backbone = subject.backbone.bytes + subject.backbone.embedding_bytes + fit.context_bytes;
  (has_gpu ? fit.gpu_backbone : fit.host_backbone) = backbone;
  fit.host_backbone += subject.backbone.table_bytes;
  fit.gpu_is_too_small = has_gpu && backbone > room;
  fit.gpu_cache = std::clamp((room - backbone) * 7 / 8 - 0x1p30, 0.0, subject.survey.bytes());
  fit.fits_on_gpu_alone = backbone + subject.survey.stored() <= room;
}

Fit fit_with_context(const Subject& subject, const Machine& machine, int context, const LayerOptions& options) {
  Fit fit{.context = context, .context_bytes = subject.backbone.context.bytes_for(context)};
  const std::vector<LayerGroup>& groups = subject.survey.groups;
  for (const LayerGroup& group : groups) fit.host_layers.push_back(group.count());
  const double room = std::max(machine.vram - gpu_reserve(subject, machine.vram), 0.0);
  subject.is_gguf ? place_as_llama_cpp(fit, subject, room) : place_as_pytorch(fit, subject, room, machine.vram > 0);

  fit.runtime_keeps_experts = subject.is_gguf && machine.vram > 0;
  for (std::size_t index = 0; index < groups.size(); ++index) {
    const LayerGroup& group = groups[index];
    fit.host_experts +=
        fit.host_layers[index] * (fit.runtime_keeps_experts ? static_cast<double>(group.stored) : group.bytes());
  }
  fit.host_spare = machine.ram - host_reserve(subject, machine.ram) - fit.host_backbone - fit.host_experts;
  fit.fits = !fit.gpu_is_too_small && fit.host_spare >= 0;
  const bool may_stay_in_files = fit.runtime_keeps_experts || options.layout == Layout::in_place ||
                                 (options.layout == Layout::automatic && options.quantize_bits == 0);
  fit.can_run = fit.fits || (may_stay_in_files && !fit.gpu_is_too_small && fit.host_backbone < machine.ram);
  return fit;
}

}  // namespace

// A shorter context is worth having only if it makes the model fit, or else lets it run at all. llama.cpp by itself
// would also shorten it to keep all on the GPU, and our command must not be slower than that.
Fit find_fit(const Subject& subject, const Machine& machine, std::optional<int> context, const LayerOptions& options) {
  const int longest = std::min(subject.backbone.longest_context.value_or(kLongestUsualContext), kLongestUsualContext);
  const auto merit = [&](const Fit& fit) {
    return std::tuple(fit.fits, fit.can_run, fit.runtime_keeps_experts && fit.host_backbone == 0,
                      fit.runtime_keeps_experts && fit.fits_on_gpu_alone);
  };
  Fit best = fit_with_context(subject, machine, context.value_or(longest), options);
  for (int tokens = longest / 2; !context && tokens >= kShortestUsualContext; tokens /= 2) {
    if (const Fit shorter = fit_with_context(subject, machine, tokens, options); merit(shorter) > merit(best))
      best = shorter;
  }
  return best;
}

std::vector<Alternative> find_alternatives(const Subject& subject, const Machine& machine, std::optional<int> context) {
  std::vector<Alternative> found;
  const auto consider = [&](const Subject& other, Format format, const LayerOptions& options) {
    // Where only the backbone was too large, experts of the same size will do.
    const double bytes = other.survey.bytes();
    const bool gains =
        options.quantize_bits == 0 ? bytes < 1.1 * subject.survey.bytes() : bytes < subject.survey.bytes();
    if (gains && find_fit(other, machine, context, options).fits)
      found.push_back({format, bytes, options.quantize_bits});
  };
  // The llama.cpp plug-in rounds only what it packs, which beside a GPU is a second copy.
  for (const int bits : subject.is_gguf ? std::vector<int>() : std::vector{8, 4}) {
    const LayerOptions rounding{.quantize_bits = bits};
    consider(with_options(subject, rounding), bits == 8 ? Format::q8_0 : Format::q4_0, rounding);
  }
  using enum Format;
  for (const Format format : {q8_0, q6_k, q5_k, q4_k, iq4_xs, q3_k, iq3_xxs, q2_k, iq2_xxs, iq1_s})
    consider(as_gguf(subject, format, {}), format, {});
  return found;
}

}  // namespace hostmoe::advice
