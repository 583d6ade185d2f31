#include "tests/integrations/llama/stand_in_gpu.hpp"

#include <ggml-backend-impl.h>
#include <ggml-cpu.h>

namespace hostmoe::test {
namespace {

ggml_backend_reg registration{};
ggml_backend_device device{};
ggml_backend_buffer_type own_memory{};
ggml_backend_buffer_type pinned_memory{};

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, std::size_t size) {
  ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
  buffer->buft = type;
  buffer->iface.cpy_tensor = nullptr;
  return buffer;
}

ggml_backend_t make_backend(ggml_backend_dev_t /*device*/, const char* /*parameters*/) {
  ggml_backend_t backend = ggml_backend_cpu_init();
  ggml_backend_cpu_set_n_threads(backend, 1);
  backend->device = &device;
  backend->iface.get_name = [](ggml_backend_t) { return kStandInName; };
  return backend;
}

}  // namespace

StandInGpu::StandInGpu() {
  own_memory = pinned_memory = *ggml_backend_cpu_buffer_type();
  own_memory.device = pinned_memory.device = &device;
  own_memory.iface.alloc_buffer = pinned_memory.iface.alloc_buffer = allocate;
  own_memory.iface.is_host = nullptr;

  device.reg = &registration;
  device.iface.get_name = device.iface.get_description = [](ggml_backend_dev_t) { return kStandInName; };
  device.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
  device.iface.init_backend = make_backend;
  device.iface.get_buffer_type = [](ggml_backend_dev_t) { return &own_memory; };
  device.iface.get_host_buffer_type = [](ggml_backend_dev_t) { return &pinned_memory; };
  device.iface.supports_op = [](ggml_backend_dev_t, const ggml_tensor*) { return true; };
  device.iface.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) { return type == &own_memory; };
  device.iface.offload_op = [](ggml_backend_dev_t, const ggml_tensor* node) {
    return node->op == GGML_OP_MUL_MAT_ID && node->ne[2] >= 32;
  };

  registration.api_version = GGML_BACKEND_API_VERSION;
  registration.iface.get_name = [](ggml_backend_reg_t) { return kStandInName; };
  registration.iface.get_device_count = [](ggml_backend_reg_t) { return std::size_t{1}; };
  registration.iface.get_device = [](ggml_backend_reg_t, std::size_t) { return &device; };
  ggml_backend_register(&registration);
}

StandInGpu::~StandInGpu() { ggml_backend_unload(&registration); }

}  // namespace hostmoe::test
