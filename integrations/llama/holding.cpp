#include "integrations/llama/holding.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <filesystem>
#include <set>

#include "integrations/llama/workers.hpp"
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
  return !free || setting("HOSTMOE_CHECK_MEMORY") == "0" || bytes_of_open_files() <= *free / 10 * 9;
}

// An RPC server is a GPU that does not.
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

std::optional<Layout> asked_layout() {
  const std::string_view layout = setting("HOSTMOE_LAYOUT");
  if (layout.empty()) return std::nullopt;
  if (layout == "packed") return Layout::packed;
  if (layout == "widened") return Layout::widened;
  if (layout == "in_place") return Layout::in_place;
  throw Error(ErrorKind::invalid_argument,
              fmt::format("HOSTMOE_LAYOUT must be packed, widened or in_place, not '{}'", layout));
}

// ggml gives its questions no way to fail. A bad setting is reported when the workers start.
bool must_stay_in_place() try {
  const std::optional<Layout> layout = asked_layout();
  return layout ? layout == Layout::in_place : !model_fits();
} catch (const std::exception&) {
  return false;
}

// If the workers cannot start, taking the experts makes the load fail with the cause, instead of every later batch.
bool replaces_ggmls_copy() { return !Workers::start_early() || (!a_gpu_reads_host_weights() && !must_stay_in_place()); }

}  // namespace hostmoe::llama
