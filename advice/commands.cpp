#include "advice/commands.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "settings/table.hpp"
#include "topology/id_list.hpp"

namespace hostmoe::advice {
namespace {

std::string shell_word(std::string_view word) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+.,:/@%=";
  if (word.find_first_not_of(kPlain) == std::string_view::npos) return std::string(word);
  std::string text = "'";
  for (const char letter : word) text += letter == '\'' ? std::string(R"('\'')") : std::string(1, letter);
  return text + "'";
}

// Each is followed by a space. llama.cpp has a flag for its own threads, which are faster there than our workers.
std::string variables_for(const Wishes& wishes, bool with_threads) {
  const auto& [backend, layer, hub_name, hub_file] = wishes;
  std::string text;
  const auto add = [&](bool is_set, std::string_view name, const auto& value) {
    if (is_set) text += fmt::format("HOSTMOE_{}={} ", name, value);
  };
  add(with_threads && backend.threads > 0, "THREADS", backend.threads);
  add(!backend.cpus.empty(), "CPUS", topology::format_ids(backend.cpus));
  add(!backend.nodes.empty(), "NODES", topology::format_ids(backend.nodes));
  add(!backend.isa.empty(), "ISA", shell_word(backend.isa));
  add(layer.layout != Layout::automatic, "LAYOUT", settings::name_of(layer.layout));
  add(layer.kernels != Kernels::automatic, "KERNELS", settings::name_of(layer.kernels));
  add(layer.quantize_bits != 0, "QUANTIZE", layer.quantize_bits);
  add(layer.precise, "PRECISE", 1);
  return text;
}

// llama.cpp sends a batch of 32 tokens or more to the GPU, in chunks of 512 that each pay for sending the experts.
std::string llama_command(const Subject& subject, const Machine& machine, const Fit& fit,
                          const std::optional<Rates>& rates, const Wishes& wishes) {
  constexpr int kUsualThreshold = 32;
  std::string variables = variables_for(wishes, false);
  std::string flags = fmt::format("-c {}", fit.context);
  if (wishes.backend.threads > 0) flags += fmt::format(" -t {}", wishes.backend.threads);
  if (rates && machine.vram > 0 && !fit.fits_on_gpu_alone) {
    flags += rates->streamed_from ? fmt::format(" -ub {}", rates->chunk) : " --no-op-offload";
    if (rates->streamed_from > kUsualThreshold)
      variables += fmt::format("GGML_OP_OFFLOAD_MIN_BATCH={} ", *rates->streamed_from);
  }
  // The server's cache of prompts would grow to 8 GiB, and push experts out to the disk. Older versions lack the flag
  // for this, but ignore the variable.
  constexpr int kUsualCacheMib = 8192;
  const double cache_mib = std::max(fit.host_spare, 0.0) / 2 / 0x1p20;
  if (cache_mib < kUsualCacheMib && !fit.fits_on_gpu_alone)
    variables += fmt::format("LLAMA_ARG_CACHE_RAM={:.0f} ", cache_mib);
  const std::string model = subject.path.empty()      ? fmt::format("-m {}", kPlaceholder)
                            : wishes.hub_name.empty() ? "-m " + shell_word(subject.path)
                                                      : fmt::format("-hf {} -hff {}", shell_word(wishes.hub_name),
                                                                    shell_word(wishes.hub_file));
  return fmt::format("{}hostmoe exec -- llama-server {} {}", variables, model, flags);
}

// The adapter for SGLang refuses all other experts. See hostmoe/sglang/_method.py.
bool suits_sglang(const LayerGroup& group) {
  using enum ActivationKind;
  const ActivationKind kind = group.experts.activation.kind;
  return kind == swiglu || kind == swiglu_capped || kind == swiglu_oai;
}

// vLLM's own code for Inkling handles the experts, so the adapter refuses it. See hostmoe/vllm/_settings.py.
bool suits_vllm(const Subject& subject) {
  return subject.family == nullptr || !subject.family->hub.starts_with("inkling_");
}

// transformers does not read Mistral's own folders, and Llama 4's experts do not go through its interface for them. It
// also turns a quantized backbone into floats, which may then exceed the GPU.
bool suits_transformers(const Subject& subject, const Machine& machine, const Fit& fit) {
  const double growth = std::max(2 * subject.backbone.weights - subject.backbone.bytes, 0.0);
  return subject.files.front().filename() != "params.json" &&
         !subject.survey.groups.front().experts.router_weight_on_input &&
         (machine.vram == 0 || fit.gpu_backbone + growth < 0.9 * machine.vram);
}

}  // namespace

std::vector<Command> commands_for(const Subject& subject, const Machine& machine, const Fit& fit,
                                  const std::optional<Rates>& rates, const Wishes& wishes) {
  if (subject.is_gguf) return {{"llama.cpp", llama_command(subject, machine, fit, rates, wishes)}};
  const std::string variables = variables_for(wishes, true);
  const std::string model = shell_word(wishes.hub_name.empty() ? subject.path : wishes.hub_name);
  std::vector<Command> commands;
  if (suits_vllm(subject))
    commands.push_back(
        {"vllm", fmt::format("{}HOSTMOE_VLLM=1 vllm serve {} --max-model-len {}", variables, model, fit.context)});
  if (std::ranges::all_of(subject.survey.groups, suits_sglang)) {
    const bool has_gpu = machine.vram > 0;
    commands.push_back({"sglang", fmt::format("{}{}HOSTMOE_SGLANG=1 sglang serve --model-path {} --context-length {}{}",
                                              variables, has_gpu ? "" : "SGLANG_USE_CPU_ENGINE=1 ", model, fit.context,
                                              has_gpu ? "" : " --device cpu")});
  }
  if (suits_transformers(subject, machine, fit))
    commands.push_back({"transformers", fmt::format("{}python -m hostmoe.transformers {}", variables, model)});
  return commands;
}

}  // namespace hostmoe::advice
