#include "integrations/llama/buffer_choice.hpp"

#include <sys/stat.h>

#include <filesystem>
#include <set>

#include "integrations/llama/workers.hpp"
#include "settings/environment.hpp"
#include "topology/free_memory.hpp"

namespace hostmoe::llama {
namespace {

// The loader asks about one tensor at a time, and tells nobody the model's size. But it has all of its files open.
std::uint64_t bytes_of_open_files() {
  std::set<std::pair<dev_t, ino_t>> seen;
  std::uint64_t bytes = 0;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    struct stat link {};
    struct stat file {};
    // A link's permissions tell how its file was opened. A log may be large too.
    if (lstat(entry.path().c_str(), &link) != 0 || (link.st_mode & S_IWUSR) != 0) continue;
    if (stat(entry.path().c_str(), &file) == 0 && S_ISREG(file.st_mode) &&
        seen.emplace(file.st_dev, file.st_ino).second)
      bytes += file.st_size;
  }
  return bytes;
}

bool model_fits() {
  const std::optional<std::uint64_t> free = topology::read_free_memory();
  // The context needs room too, and unlike a mapped file, packed experts cannot make way for it.
  return !free || settings::read("HOSTMOE_CHECK_MEMORY") == "0" || bytes_of_open_files() <= *free / 10 * 9;
}

// ggml counts an RPC server as a GPU, but such a server never reads the host's weights.
bool a_gpu_reads_host_weights() {
  for (std::size_t index = 0; index < ggml_backend_dev_count(); ++index) {
    ggml_backend_dev_t device = ggml_backend_dev_get(index);
    const auto type = ggml_backend_dev_type(device);
    if (type != GGML_BACKEND_DEVICE_TYPE_CPU && type != GGML_BACKEND_DEVICE_TYPE_ACCEL &&
        device->iface.offload_op != nullptr) {
      return true;
    }
  }
  return false;
}

}  // namespace

// ggml gives its questions no way to fail. A bad setting is reported when the workers start.
bool must_stay_in_place() try {
  const std::optional<Layout> layout = settings::read_as<Layout>("HOSTMOE_LAYOUT");
  return layout ? layout == Layout::in_place : !model_fits();
} catch (const std::exception&) {
  return false;
}

// If the workers cannot start, taking the experts makes the load fail with the cause, instead of every later batch.
bool replaces_ggmls_copy() { return !Workers::start_early() || (!a_gpu_reads_host_weights() && !must_stay_in_place()); }

}  // namespace hostmoe::llama
