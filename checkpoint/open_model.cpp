#include "checkpoint/open_model.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "checkpoint/gguf/gguf_model.hpp"
#include "checkpoint/hub/hub_model.hpp"

namespace hostmoe::checkpoint {

OpenModel::OpenModel(const std::filesystem::path& given, Download download) : path(given) {
  if (const auto folder = hub_folder_of(given)) {
    path = *folder;
    model = hub_model(open_hub_files(*folder, given != *folder ? given.filename().string() : "", download));
    const auto is_given = [&](const std::filesystem::path& file) { return file.filename() == given.filename(); };
    if (given != *folder && given.extension() == ".safetensors" && model->presence() != Presence::settings &&
        std::ranges::none_of(model->files(), is_given)) {
      io::fail(given, "it is not model.safetensors, nor a shard in the folder's index");
    }
  } else {
    is_gguf = true;
    model = gguf_model(open_gguf_parts(given, download));
  }
  if (const std::size_t count = model->layers().size(); count > kMaxLayers) {
    io::fail(path, fmt::format("it has {} layers with experts; the limit is {}", count, kMaxLayers),
             ErrorKind::unsupported);
  }
}

Experts OpenModel::experts(int layer, const std::optional<Activation>& activation) const {
  Experts described = naming_errors(path, [&] { return describe_experts(*model, layer, activation, live_layers); });
  described.name = fmt::format("{}, layer {}", path.string(), layer);
  return described;
}

}  // namespace hostmoe::checkpoint
