#include "advice/subject.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "bench/layer/presets.hpp"
#include "checkpoint/gguf/tensors.hpp"

namespace hostmoe::advice {
namespace {

// Publishers mostly keep the backbone in q8_0, or in less.
constexpr double kBytesForAGgufWeight = 34.0 / 32;

bool holds_rows(Format format, int columns) { return columns % kernels::format_info(format).block_columns == 0; }

Format format_for_rows(Format wanted, int columns) {
  const Format smaller = wanted == Format::q4_k   ? Format::q5_0
                         : wanted == Format::q5_k ? Format::q5_1
                         : wanted == Format::q6_k ? Format::q8_0
                                                  : Format::iq4_nl;
  return holds_rows(wanted, columns) ? wanted : holds_rows(smaller, columns) ? smaller : Format::f16;
}

Subject preset_subject(const bench::Preset& preset, const LayerOptions& options) {
  const bench::WholeModel& whole = preset.whole;
  Subject subject{.basis = Basis::preset,
                  .is_gguf = true,
                  .survey = {.top_k = preset.shape.top_k},
                  .backbone = {.weights = whole.other_billions * 1e9,
                               .bytes = whole.other_billions * 1e9 * kBytesForAGgufWeight,
                               .context = {whole.context_bytes, whole.windowed_bytes, whole.window}}};
  const Experts experts =
      fixtures::experts_without_weights(preset.shape, {preset.format, preset.format, preset.down_format});
  for (int layer = 0; layer < whole.expert_layers; ++layer) subject.survey.add(layer, experts, options);
  return subject;
}

// The plug-ins take an unknown family's activation from their runtime, and it hardly changes what a layer costs.
Survey survey_despite_family(const checkpoint::OpenModel& opened, const std::vector<int>& layers,
                             const LayerOptions& options) {
  Survey gated = survey_of(opened, layers, Activation{ActivationKind::swiglu}, options);
  if (gated.refused.empty()) return gated;
  Survey ungated = survey_of(opened, layers, Activation{ActivationKind::relu2}, options);
  return ungated.refused.empty() ? ungated : gated;
}

[[noreturn]] void refuse_name(const std::string& model) {
  std::vector<std::string_view> names;
  for (const bench::Preset& preset : bench::kPresets) names.push_back(preset.name);
  const bool may_be_on_hub = std::ranges::count(model, '/') == 1 && !model.starts_with('/') &&
                             !model.starts_with('.') && !model.ends_with(".gguf");
  throw bad_file("{}: there is no such file, folder or preset. {}", model,
                 may_be_on_hub ? "Only the command that pip installs takes names on the hub: download its config.json"
                               : fmt::format("The presets are {}", fmt::join(names, ", ")));
}

Subject rebuilt(Subject subject, const LayerOptions& options, const std::function<Experts(const Experts&)>& change) {
  for (const LayerGroup& group : std::exchange(subject.survey.groups, {})) {
    const Experts experts = change(group.experts);
    for (const int layer : group.layers) subject.survey.add(layer, experts, options);
  }
  return subject;
}

}  // namespace

Subject find_subject(const std::string& model, const std::optional<Activation>& activation,
                     const LayerOptions& options) {
  std::error_code error;
  if (std::filesystem::symlink_status(model, error).type() == std::filesystem::file_type::not_found) {
    const auto* preset = std::ranges::find(bench::kPresets, lower_case(model), &bench::Preset::name);
    if (preset == bench::kPresets.end()) refuse_name(model);
    return preset_subject(*preset, options);
  }
  const checkpoint::OpenModel opened(model, checkpoint::Download::unfinished);
  const checkpoint::Presence presence = opened.model->presence();
  Subject subject{.basis = presence == checkpoint::Presence::whole     ? Basis::files
                           : presence == checkpoint::Presence::headers ? Basis::headers
                                                                       : Basis::settings,
                  .is_gguf = opened.is_gguf,
                  .backbone = opened.model->backbone(),
                  .files = opened.model->files(),
                  .family = opened.model->family()};
  subject.path = (opened.is_gguf ? subject.files.front() : opened.path).string();
  // Runtimes leave out the layers that only draft tokens, unless the file is nothing but a draft.
  std::vector<int> layers = opened.model->layers();
  const auto drafts = [&](int layer) { return subject.backbone.drafts(layer); };
  if (!std::ranges::all_of(layers, drafts)) std::erase_if(layers, drafts);
  subject.survey = subject.family == nullptr && !activation ? survey_despite_family(opened, layers, options)
                                                            : survey_of(opened, layers, activation, options);
  subject.survey.check_none_refused();
  return subject;
}

bool is_gguf_type(Format format) {
  for (std::uint32_t type = 0; type < checkpoint::kGgmlTypes; ++type) {
    if (checkpoint::format_of_type(type) == format) return true;
  }
  return false;
}

Subject as_gguf(const Subject& subject, Format format, const LayerOptions& options) {
  Subject other = rebuilt(subject, options, [&](const Experts& like) {
    const Format first = format_for_rows(format, like.hidden_size);
    Experts experts =
        fixtures::experts_without_weights({like.hidden_size, like.intermediate_size, like.count},
                                          {first, first, format_for_rows(format, like.intermediate_size)});
    experts.activation = like.activation;
    return experts;
  });
  other.is_gguf = true;
  other.path.clear();
  other.files.clear();
  checkpoint::Backbone& backbone = other.backbone;
  if (backbone.weights > 0) backbone.bytes = std::min(backbone.bytes, backbone.weights * kBytesForAGgufWeight);
  return other;
}

Subject with_options(Subject subject, const LayerOptions& options) {
  return rebuilt(std::move(subject), options, [](const Experts& same) { return same; });
}

}  // namespace hostmoe::advice
