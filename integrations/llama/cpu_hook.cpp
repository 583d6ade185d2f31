#include "integrations/llama/cpu_hook.hpp"

#include <algorithm>
#include <exception>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/errors.hpp"
#include "integrations/llama/buffer.hpp"
#include "integrations/llama/buffer_choice.hpp"

namespace hostmoe::llama {
namespace {

// These are set once, while the plug-in is loaded.
ggml_backend_device_i stock_device;
ggml_backend_reg_i stock_registration;
ggml_backend_set_n_threads_t stock_set_threads;
ggml_backend_set_abort_callback_t stock_set_abort_callback;
std::vector<ggml_backend_buffer_type_t> repacking_types;
std::vector<ggml_backend_buffer_type_t> offered_types;  // ours, then those, then null

// It has the identity and the context of the stock backend within it, so ggml's own functions accept it.
struct HookedBackend : ggml_backend {
  explicit HookedBackend(CpuBackend stock) : ggml_backend(*stock), runner(std::move(stock), stock_set_threads) {
    iface.graph_compute = compute;
    iface.free = [](ggml_backend_t self) { delete static_cast<HookedBackend*>(self); };
  }

  static ggml_status compute(ggml_backend_t self, ggml_cgraph* graph) {
    return static_cast<HookedBackend*>(self)->runner.compute(*graph);
  }

  Runner runner;
};

ggml_backend_t make_hooked_backend(ggml_backend_dev_t device, const char* parameters) try {
  CpuBackend stock(stock_device.init_backend(device, parameters));
  return stock ? new HookedBackend(std::move(stock)) : nullptr;
} catch (const std::exception& error) {
  GGML_LOG_ERROR("hostmoe: %s\n", error.what());
  return nullptr;
}

void set_threads(ggml_backend_t backend, int threads) {
  stock_set_threads(backend, threads);
  if (backend->iface.graph_compute == HookedBackend::compute)
    static_cast<HookedBackend*>(backend)->runner.set_threads(threads);
}

void set_abort_callback(ggml_backend_t backend, ggml_abort_callback callback, void* data) {
  stock_set_abort_callback(backend, callback, data);
  if (backend->iface.graph_compute == HookedBackend::compute)
    static_cast<HookedBackend*>(backend)->runner.set_abort_callback(callback, data);
}

// The loader's buffer is empty and is freed straight after its question, so it may stand for another type meanwhile.
bool ggml_would_repack(ggml_backend_dev_t device, const ggml_tensor& product) {
  ggml_backend_buffer_type_t& asked = product.src[0]->buffer->buft;
  return std::ranges::any_of(repacking_types, [&](ggml_backend_buffer_type_t type) {
    ggml_backend_buffer_type_t ours = std::exchange(asked, type);
    const bool accepted = stock_device.supports_op(device, &product);
    asked = ours;
    return accepted;
  });
}

// The rest of a layer follows its first tensor, as Q4_K_M's Q6_K does, so that the layer can run as one call.
bool takes_from_repacking(ggml_backend_dev_t device, const ggml_tensor& product) {
  thread_local std::string last_layer;
  const std::string_view name = product.src[0]->name;
  const std::string_view layer = name.substr(0, name.rfind("ffn_"));
  const bool takes =
      (layer == last_layer && name.find("ffn_gate") == std::string_view::npos) || ggml_would_repack(device, product);
  last_layer = takes ? layer : "no layer";
  return takes;
}

// Beside a GPU, the loader comes to the repacking types only if it may not use the GPU's, as with `--no-host` or
// `--device none`. Repacked experts would be out of the GPU's reach and of ours, so we pack those instead. Where they
// must stay in place, nobody may.
bool cpu_supports(ggml_backend_dev_t device, const ggml_tensor* node) {
  const ggml_tensor* weights = node->src[0];
  const bool asks_about_experts = node->op == GGML_OP_MUL_MAT_ID && is_loaders_question(*weights) &&
                                  is_models_experts(*weights) && Weights::can_pack(*weights);
  if (asks_about_experts && !ggml_backend_buffer_is_host(weights->buffer)) {
    if (must_stay_in_place()) return false;
    if (is_ours(*weights)) return takes_from_repacking(device, *node);
  }
  const auto offers_our_type = [](const ggml_tensor* source) {
    return source != nullptr && is_ours(*source) && is_loaders_question(*source);
  };
  return std::ranges::none_of(node->src, offers_our_type) && stock_device.supports_op(device, node);
}

constexpr const char* kSetThreads = "ggml_backend_set_n_threads";
constexpr const char* kSetAbortCallback = "ggml_backend_set_abort_callback";
constexpr const char* kListExtraTypes = "ggml_backend_dev_get_extra_bufts";

void* find_cpu_function(ggml_backend_reg_t registration, const char* name) {
  const ggml_backend_dev_get_extra_bufts_t list_types = [](ggml_backend_dev_t) { return offered_types.data(); };
  if (name == std::string_view(kSetThreads)) return reinterpret_cast<void*>(set_threads);
  if (name == std::string_view(kSetAbortCallback) && stock_set_abort_callback != nullptr)
    return reinterpret_cast<void*>(set_abort_callback);
  if (name == std::string_view(kListExtraTypes)) return reinterpret_cast<void*>(list_types);
  return stock_registration.get_proc_address(registration, name);
}

}  // namespace

void hook_cpu_device(ggml_backend_dev_t our_device) {
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (cpu == nullptr || cpu->iface.init_backend == make_hooked_backend) return;
  stock_set_threads =
      reinterpret_cast<ggml_backend_set_n_threads_t>(ggml_backend_reg_get_proc_address(cpu->reg, kSetThreads));
  if (stock_set_threads == nullptr) return;
  stock_set_abort_callback = reinterpret_cast<ggml_backend_set_abort_callback_t>(
      ggml_backend_reg_get_proc_address(cpu->reg, kSetAbortCallback));
  if (void* list = ggml_backend_reg_get_proc_address(cpu->reg, kListExtraTypes)) {
    auto* type = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(list)(cpu);
    for (; type != nullptr && *type != nullptr; ++type) repacking_types.push_back(*type);
  }
  offered_types = repacking_types;
  offered_types.insert(offered_types.begin(), ggml_backend_dev_buffer_type(our_device));
  offered_types.push_back(nullptr);

  stock_device = cpu->iface;
  stock_registration = cpu->reg->iface;
  cpu->iface.init_backend = make_hooked_backend;
  cpu->iface.supports_op = cpu_supports;
  cpu->reg->iface.get_proc_address = find_cpu_function;
}

std::unique_ptr<Runner> make_runner_with_own_cpu() {
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (cpu == nullptr) throw unsupported("ggml has no CPU backend");
  hook_cpu_device(ggml_backend_dev_by_name(kDeviceName));
  if (stock_set_threads == nullptr) throw unsupported("ggml's CPU backend takes no thread count");
  CpuBackend stock(stock_device.init_backend(cpu, nullptr));
  if (!stock) throw unsupported("ggml's CPU backend did not start");
  return std::make_unique<Runner>(std::move(stock), stock_set_threads);
}

}  // namespace hostmoe::llama
