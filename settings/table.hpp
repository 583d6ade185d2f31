// Every environment variable that hostmoe reads while it runs, in any front end. To add one, add its row here and in
// docs/settings.md, which a test compares with this table, and read it through settings/environment.hpp.
#pragma once

#include <span>
#include <string_view>

#include "hostmoe/options.hpp"

namespace hostmoe::settings {

using Names = std::span<const std::string_view>;

// What users call the values of the public enums, in the order of the enumerators.
inline constexpr std::string_view kLayouts[] = {"automatic", "in_place", "widened", "packed"};
inline constexpr std::string_view kKernels[] = {"automatic", "builtin", "onednn"};
inline constexpr std::string_view kHandoffs[] = {"automatic", "memory_operations", "host_functions"};
constexpr Names names_of(Layout /*any*/) { return kLayouts; }
constexpr Names names_of(Kernels /*any*/) { return kKernels; }
constexpr Names names_of(Handoff /*any*/) { return kHandoffs; }
constexpr std::string_view name_of(auto value) { return names_of(value)[static_cast<int>(value)]; }

inline constexpr std::string_view kQuantizeBits[] = {"0", "4", "8"};
inline constexpr std::string_view kPrefetchStreams[] = {"1", "2", "8"};
inline constexpr std::string_view kDraftPlaces[] = {"cpu", "gpu"};

enum class Kind {
  flag,          // On or off.
  lenient_flag,  // On unless it says off, so no value is an error.
  thread_count,
  size,     // A number with a unit, such as 1.5GB. Its canonical spelling is the bytes.
  id_list,  // Numbers of CPUs or nodes, such as 0-3,8.
  choice,   // One of the row's choices.
  name,     // Case and hyphens are forgiven as in a choice, but only the code that uses it knows the valid names.
  text,     // The code that uses it checks it.
};

struct Setting {
  std::string_view name;
  Kind kind;
  std::string_view if_unset;
  std::string_view meaning;
  Names choices{};
};

inline constexpr Setting kTable[] = {
    {"HOSTMOE_THREADS", Kind::thread_count, "one for each physical core", "The number of workers"},
    {"HOSTMOE_CPUS", Kind::id_list, "all", "The CPUs that workers may use"},
    {"HOSTMOE_NODES", Kind::id_list, "all", "The NUMA nodes whose CPUs workers may use"},
    {"HOSTMOE_HUGE_PAGES", Kind::flag, "1", "Keeps weights and workspace on transparent huge pages"},
    {"HOSTMOE_ISA", Kind::name, "the best", "The instruction set, such as avx2"},
    {"HOSTMOE_PREFETCH", Kind::choice, "chosen for the CPU", "How many streams prefetch weights", kPrefetchStreams},
    {"HOSTMOE_LOOK_AHEAD", Kind::flag, "on while it saves time", "Reads the next layer's likely experts between calls"},
    {"HOSTMOE_HANDOFF", Kind::choice, "automatic", "How a CUDA stream and the workers signal each other", kHandoffs},
    {"HOSTMOE_WATCH", Kind::text, "none", "A folder in which to offer counters and a trace"},
    {"HOSTMOE_LAYOUT", Kind::choice, "automatic", "How a layer holds its weights", kLayouts},
    {"HOSTMOE_LAYOUT_BUDGET", Kind::size, "under half of what would stay free",
     "The most memory that the automatic layout spends on speed"},
    {"HOSTMOE_PRECISE", Kind::flag, "0", "Keeps activations from being rounded"},
    {"HOSTMOE_QUANTIZE", Kind::choice, "0", "Rounds float weights to this many bits as they load", kQuantizeBits},
    {"HOSTMOE_KERNELS", Kind::choice, "automatic", "Who multiplies the matrices", kKernels},
    {"HOSTMOE_CHECK_MEMORY", Kind::lenient_flag, "1", "Refuses weights that exceed the free memory"},
    {"HOSTMOE_VERBOSE", Kind::lenient_flag, "0",
     "llama.cpp: says at exit how many layers hostmoe ran, and what it read ahead"},
    {"HOSTMOE_VLLM", Kind::lenient_flag, "0", "vLLM: turns the plug-in on"},
    {"HOSTMOE_VLLM_LAYERS", Kind::text, "all", "vLLM: the layers whose experts go to the CPU, such as 0-19,24"},
    {"HOSTMOE_SGLANG", Kind::lenient_flag, "0", "SGLang: turns the plug-in on"},
    {"HOSTMOE_DRAFT", Kind::choice, "chosen by size", "vLLM and SGLang: where a draft's experts go", kDraftPlaces},
    {"HOSTMOE_GGUF", Kind::text, "none", "vLLM and SGLang: a GGUF file from which the experts come"},
    {"HOSTMOE_GPU_PROMPTS", Kind::flag, "on where it saves time",
     "Python adapters: streams experts to the GPU for long prompts"},
    {"HOSTMOE_GPU_CACHE", Kind::size, "what the context leaves",
     "Python adapters: the GPU memory for the experts most in demand"},
    {"HOSTMOE_ACTIVATION", Kind::name, "none", "Python adapters: the activation of an unknown family, such as swiglu"},
};

}  // namespace hostmoe::settings
