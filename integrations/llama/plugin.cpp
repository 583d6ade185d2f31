// The tables through which ggml sees the plug-in. Their entries are set by name, since ggml adds and reorders them.
#include <cstdio>
#include <exception>
#include <string_view>

#include "integrations/llama/abi.hpp"
#include "integrations/llama/buffer.hpp"
#include "integrations/llama/cpu_hook.hpp"
#include "integrations/llama/runner.hpp"
#include "integrations/llama/support.hpp"

namespace hostmoe::llama {
namespace {

Runner& runner(ggml_backend_t backend) { return *static_cast<Runner*>(backend->context); }

ggml_backend_t make_backend(ggml_backend_dev_t device, const char* /*parameters*/) try {
  static ggml_guid guid = {0x9b, 0x41, 0x6e, 0xd2, 0x07, 0x5c, 0x4f, 0x38,
                           0xa6, 0xe1, 0x2d, 0x90, 0x73, 0xbf, 0x18, 0xc4};
  auto backend = std::make_unique<ggml_backend>();
  backend->guid = &guid;
  backend->iface.get_name = [](ggml_backend_t) { return kDeviceName; };
  backend->iface.free = [](ggml_backend_t self) {
    delete &runner(self);
    delete self;
  };
  backend->iface.graph_compute = [](ggml_backend_t self, ggml_cgraph* graph) { return runner(self).compute(*graph); };
  backend->device = device;
  backend->context = make_runner_with_own_cpu().release();
  return backend.release();
} catch (const std::exception& error) {
  GGML_LOG_ERROR("hostmoe: %s\n", error.what());
  return nullptr;
}

void describe(ggml_backend_dev_t device, ggml_backend_dev_props* properties) {
  *properties = {};
  properties->name = kDeviceName;
  properties->description = ggml_backend_dev_description(device);
  properties->type = ggml_backend_dev_type(device);
  // Without these two, llama.cpp would not pipeline its GPUs. For a device that makes no events, it simply waits.
  properties->caps.async = true;
  properties->caps.events = true;
  [](auto& capabilities) {
    if constexpr (requires { capabilities.mmap_support; }) capabilities.mmap_support = true;
  }(properties->caps);
}

ggml_backend_device make_device(ggml_backend_reg_t registration) {
  ggml_backend_device device{};
  device.iface.get_name = [](ggml_backend_dev_t) { return kDeviceName; };
  device.iface.get_description = [](ggml_backend_dev_t) { return "hostmoe " HOSTMOE_VERSION ", for routed experts"; };
  device.iface.get_memory = [](ggml_backend_dev_t, std::size_t* free, std::size_t* total) { *free = *total = 0; };
  // llama.cpp offers such a device every weight that stays on the CPU, before its own buffers.
  device.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  device.iface.get_props = describe;
  device.iface.init_backend = make_backend;
  device.iface.get_buffer_type = [](ggml_backend_dev_t self) {
    static ggml_backend_buffer_type type = make_buffer_type(self);
    return &type;
  };
  device.iface.supports_op = [](ggml_backend_dev_t, const ggml_tensor* node) { return supports(*node); };
  device.iface.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return is_ours(type) || ggml_backend_buft_is_host(type);
  };
  device.reg = registration;
  return device;
}

void* find_function(ggml_backend_reg_t /*registration*/, const char* name) {
  const ggml_backend_set_n_threads_t set_threads = [](ggml_backend_t backend, int threads) {
    runner(backend).set_threads(threads);
  };
  const ggml_backend_set_abort_callback_t set_abort_callback = [](ggml_backend_t backend, ggml_abort_callback callback,
                                                                  void* data) {
    runner(backend).set_abort_callback(callback, data);
  };
  if (name == std::string_view("ggml_backend_set_n_threads")) return reinterpret_cast<void*>(set_threads);
  if (name == std::string_view("ggml_backend_set_abort_callback")) return reinterpret_cast<void*>(set_abort_callback);
  return nullptr;
}

ggml_backend_reg make_registration() {
  ggml_backend_reg registration{};
  registration.api_version = GGML_BACKEND_API_VERSION;
  registration.iface.get_name = [](ggml_backend_reg_t) { return kDeviceName; };
  registration.iface.get_device_count = [](ggml_backend_reg_t) { return std::size_t{1}; };
  registration.iface.get_device = [](ggml_backend_reg_t self, std::size_t) {
    static ggml_backend_device device = make_device(self);
    return &device;
  };
  registration.iface.get_proc_address = find_function;
  return registration;
}

}  // namespace
}  // namespace hostmoe::llama

// 0 declines. The reason goes past ggml's log, which some programs silence.
extern "C" HOSTMOE_API int ggml_backend_score() {
  const std::string difference = hostmoe::llama::abi_difference();
  if (difference.empty()) return 1;
  std::fprintf(stderr,
               "hostmoe: the plug-in stays off, since %s. Build it with -DHOSTMOE_LLAMA_CPP_DIR naming the source "
               "of this llama.cpp.\n",
               difference.c_str());
  return 0;
}

extern "C" HOSTMOE_API ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg registration = hostmoe::llama::make_registration();
  hostmoe::llama::hook_cpu_device(ggml_backend_reg_dev_get(&registration, 0));
  return &registration;
}
