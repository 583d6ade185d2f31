#include "advice/survey.hpp"

#include <algorithm>
#include <tuple>

#include "base/errors.hpp"
#include "cpu_backend/moe/store/holding.hpp"
#include "cpu_backend/moe/validate.hpp"

namespace hostmoe::advice {
namespace {

// What Backend::load would take, but for the rounding to pages.
std::size_t memory_needed(const Experts& experts, const LayerOptions& options) {
  std::size_t floats = 0;
  for (const Projection* projection : {&experts.gate, &experts.up, &experts.down})
    floats += projection->scales.size() + projection->bias.size();
  return sizeof(float) * floats + moe::weight_bytes(moe::projections_of(experts), options);
}

auto traits_of(const LayerGroup& group) {
  const Experts& experts = group.experts;
  return std::tuple(experts.count, experts.hidden_size, experts.intermediate_size, experts.gate.format,
                    experts.up.format, experts.down.format, experts.activation.kind, experts.activation.limit,
                    experts.down.bias.empty(), group.memory, group.stored);
}

template <class Figure>
auto total_over(const std::vector<LayerGroup>& groups, Figure figure) {
  std::remove_cvref_t<std::invoke_result_t<Figure, const LayerGroup&>> total = 0;
  for (const LayerGroup& group : groups) total += group.count() * std::invoke(figure, group);
  return total;
}

}  // namespace

void Survey::add(int layer, const Experts& experts, const LayerOptions& options) {
  const LayerGroup alone{
      experts, {}, memory_needed(experts, options), memory_needed(experts, {.left_out = options.left_out})};
  const auto alike = std::ranges::find(groups, traits_of(alone), traits_of);
  (alike != groups.end() ? *alike : groups.emplace_back(alone)).layers.push_back(layer);
  if (!experts.warning.empty()) warnings.insert(experts.warning);
}

int Survey::used_in(const LayerGroup& group) const { return std::min(top_k.value_or(1), group.experts.count); }

int Survey::layers() const {
  return total_over(groups, [](const LayerGroup& /*group*/) { return 1; });
}

std::size_t Survey::memory() const { return total_over(groups, &LayerGroup::memory); }
double Survey::stored() const { return static_cast<double>(total_over(groups, &LayerGroup::stored)); }
double Survey::bytes() const { return total_over(groups, &LayerGroup::bytes); }

double Survey::token_share() const {
  const auto token_bytes = [&](const LayerGroup& group) {
    return static_cast<double>(group.stored) * used_in(group) / group.experts.count;
  };
  return total_over(groups, token_bytes) / stored();
}

void Survey::check_none_refused() const {
  if (refused.empty()) return;
  throw other_error("{} of {} layers cannot run; layer {}: {}", refused.size(), refused.size() + layers(),
                    refused[0].layer, refused[0].cause);
}

Survey survey_of(const checkpoint::OpenModel& opened, const std::vector<int>& layers,
                 const std::optional<Activation>& activation, const LayerOptions& options) {
  if (layers.empty()) (void)opened.experts(0, activation);  // This throws the cause.
  Survey survey{.top_k = opened.model->top_k()};
  for (const int layer : layers) {
    try {
      const Experts experts = opened.experts(layer, activation);
      moe::validate(experts, options);
      survey.add(layer, experts, options);
    } catch (const Error& error) {
      survey.refused.push_back({layer, error.what()});
    }
  }
  return survey;
}

}  // namespace hostmoe::advice
