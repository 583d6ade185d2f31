#include "integrations/llama/loader.hpp"

#include <map>
#include <mutex>
#include <optional>

#include "integrations/llama/symbols.hpp"
#include "integrations/llama/weights.hpp"

namespace hostmoe::llama {
namespace {

// The loader asks about a description of the tensor, not about the one that graphs will have.
using OfferKey = std::pair<std::string, std::size_t>;
OfferKey key_of(const Tensor& experts) { return {experts.name, ggml.nbytes(&experts)}; }

struct Offers {
  std::mutex mutex;
  std::map<OfferKey, Offer> known;
  std::map<OfferKey, Format> to_come;
};

Offers& offers() {
  static auto* all = new Offers;  // A program's threads may go on after this library's destructors have run.
  return *all;
}

bool is_ours(Offer offer) { return offer == Offer::beside_gpu || offer == Offer::alone; }

// The buffer of such a question is empty, and has no use yet.
bool is_loaders_question(const Tensor& weight) {
  return ggml.backend_buffer_get_size(weight.buffer) == 0 && ggml.backend_buffer_get_usage(weight.buffer) == 0;
}

// BLAS takes no experts. The list of devices is in a library that only the loader is sure to need.
bool may_another_device_read(const void* loader) {
  void* library = library_at(loader);
  const auto count = find_function<std::size_t (*)()>(library, "ggml_backend_dev_count");
  const auto device = find_function<Device* (*)(std::size_t)>(library, "ggml_backend_dev_get");
  if (count == nullptr || device == nullptr) return true;
  for (std::size_t index = 0; index < count(); ++index) {
    const std::string_view name = ggml.backend_dev_name(device(index));
    if (name != kCpuName && name != "BLAS") return true;
  }
  return false;
}

// Beside a GPU we take only what stock would repack, since the GPU may have the rest for large batches. But a layer
// follows its first tensor, as Q4_K_M's Q6_K does, so that it can run as one call.
Offer consider_repacking(const Tensor& experts, bool ggml_would_repack, const void* loader) {
  if (!may_another_device_read(loader)) return Offer::alone;
  thread_local std::string last_layer;
  const std::string_view name = experts.name;
  const std::string_view layer = name.substr(0, name.rfind("ffn_"));
  const bool takes = ggml_would_repack || (layer == last_layer && name.find("ffn_gate") == std::string_view::npos);
  last_layer = takes ? layer : "no layer";
  return takes ? Offer::beside_gpu : Offer::none;
}

}  // namespace

bool answer_question(SupportsNode stock, const void* caller, Device* device, const Tensor& node) {
  const bool answer = stock(device, &node);
  const Tensor* experts = node.op() == Op::mul_mat_id ? node.src[0] : nullptr;
  if (experts == nullptr || experts->buffer == nullptr || !Weights::can_hold(*experts)) return answer;
  const bool is_cpu = ggml.backend_dev_name(device) == kCpuName;
  const bool is_plain = ggml.backend_buffer_is_host(experts->buffer);
  // The scheduler would send large batches to a GPU, which it does not for repacked experts.
  if (!is_loaders_question(*experts)) return answer && (is_cpu || !is_plain || !is_ours(offer_for(*experts)));

  // The types for repacking come first in the loader's list, and the plain one last.
  thread_local std::optional<Offer> pending;
  if (is_plain && answer) {
    Workers::start_early();
    // A GPU in use would have come first, with its pinned buffer.
    const Offer offer = std::exchange(pending, std::nullopt).value_or(is_cpu ? Offer::forbidden : Offer::none);
    const std::lock_guard lock(offers().mutex);
    offers().known[key_of(*experts)] = offer;
    offers().to_come[key_of(*experts)] = Weights::format_of(*experts).value();
  } else if (!is_plain && is_cpu && Workers::start_early()->beat_ggml()) {
    if (pending.value_or(Offer::none) == Offer::none) pending = consider_repacking(*experts, answer, caller);
    return false;
  } else if (!is_plain && answer) {
    mark_as_taken(experts->name, ggml.nbytes(experts));  // A trial run of `--fit` may have had them on the CPU.
  }
  return answer;
}

std::vector<moe::PlannedWeights> experts_to_come() {
  const std::lock_guard lock(offers().mutex);
  std::vector<moe::PlannedWeights> experts;
  for (const auto& [key, format] : offers().to_come) {
    const Offer offer = offers().known.at(key);
    if (offer != Offer::forbidden) experts.push_back({format, static_cast<double>(key.second), !is_ours(offer)});
  }
  return experts;
}

void mark_as_taken(const std::string& name, std::size_t bytes) {
  const std::lock_guard lock(offers().mutex);
  offers().to_come.erase({name, bytes});
}

bool are_all_taken() {
  const std::lock_guard lock(offers().mutex);
  return offers().to_come.empty() && !offers().known.empty();
}

Offer offer_for(const Tensor& experts) {
  const std::lock_guard lock(offers().mutex);
  const auto found = offers().known.find(key_of(experts));
  return found != offers().known.end() ? found->second : Offer::none;
}

}  // namespace hostmoe::llama
