#include "cpu_backend/moe/loaded_layer.hpp"

#include <algorithm>
#include <cmath>

#include "base/errors.hpp"
#include "cpu_backend/moe/export/unpack.hpp"
#include "cpu_backend/moe/validate.hpp"
#include "sources/source.hpp"
#include "topology/paging.hpp"

namespace hostmoe::moe {
namespace {

// Returns the experts that the layer will have.
Experts checked_and_mapped(const Experts& source, const LayerOptions& options) {
  return naming_errors(source.name, [&] {
    validate(source, options);
    return options.expert_map.empty() ? source : sources::map_experts(source, options.expert_map);
  });
}

// Weights that alone exceed the memory are refused here, before they get any addresses.
LayoutDecision decide_for_layer(const Experts& experts, const LayerOptions& options, Engine& engine) {
  LayoutDecision decision = naming_errors(
      experts.name, [&] { return decide_layout(projections_of(experts), options, engine.layout_advice()); });
  if (decision.options.layout == Layout::in_place && options.layout != Layout::in_place)
    engine.warn(
        "the memory is too small for a copy of the model, so some layers are computed in place, from its files");
  return decision;
}

LayoutDecision decide_for_matrices(const GivenProjection& given, const LayerOptions& options, Engine& engine) {
  validate(given.projection, given.experts, given.rows, given.columns, options);
  return decide_layout({given}, options, engine.layout_advice());
}

std::size_t extra_bytes_of_an_expert(const LayoutDecision& decision) {
  std::vector<GivenProjection> narrow = decision.projections;
  for (GivenProjection& given : narrow) given.is_widened = false;
  return packed_expert_bytes(decision.projections, decision.options) -
         packed_expert_bytes(narrow, {.quantize_bits = decision.options.quantize_bits});
}

Activation with_real_limit(Activation activation) {
  if (activation.limit == 0) activation.limit = detail::traits_of(activation.kind).usual_limit;
  return activation;
}

MatrixOutline outline_of(std::span<const GivenProjection> matrices, const LayerOptions& options,
                         std::span<const topology::Partition> partitions) {
  MatrixOutline outline;
  for (const GivenProjection& given : matrices) {
    const StoredShape shape = stored_shape(given, options, partitions);
    outline = {outline.matrices + 1, shape.rows, std::max(outline.columns, shape.padded_columns()), shape.split};
  }
  // Matrices are padded to whole slices of rows, as gate and up need. Serving as down, they may thus end with a panel
  // of nothing but padding, which is left out here.
  const int end = round_up(outline.rows, matrices.front().row_unit);
  for (topology::RowRange& rows : outline.split) {
    rows.first = std::min(rows.first, end);
    rows.count = std::min(rows.count, end - rows.first);
  }
  return outline;
}

int workers_in(std::span<const topology::Partition> partitions) {
  int workers = 0;
  for (const topology::Partition& partition : partitions) workers += partition.workers;
  return workers;
}

void add_paging(Outline& outline, PhaseKind first_product) {
  outline.phases.insert(std::ranges::find(outline.phases, first_product), PhaseKind::fetch);
  outline.phases.push_back(PhaseKind::cool);
}

// If an in-place layer's pages cannot be moved to the workers, the rows are dealt to the nodes that hold them instead.
// Gate and up must share a split, so up's pages decide for both.
void follow_pages(Outline& outline, const PagePlacer& placer, const Engine& engine) {
  outline.phases.push_back(PhaseKind::place);
  const auto follow = [&](MatrixOutline& matrix, int projection) {
    const auto& held = placer.held_split(projection);
    if (!held) return;
    matrix.split = *held;
    for (const topology::Partition& partition : engine.partitions()) matrix.holders.push_back(partition.workers);
  };
  follow(outline.first, outline.first.matrices - 1);
  if (outline.has_down()) follow(outline.down, outline.first.matrices);
}

Outline outline_of_matrices(const GivenProjection& given, const LayerOptions& options, const Engine& engine) {
  Outline outline{.phases = {PhaseKind::count, PhaseKind::prepare, PhaseKind::multiply},
                  .workers = workers_in(engine.partitions()),
                  .experts = given.experts,
                  .inputs = given.columns,
                  .first = outline_of({&given, 1}, options, engine.partitions())};
  if (options.layout == Layout::in_place) add_paging(outline, PhaseKind::multiply);
  return outline;
}

}  // namespace

Outline outline_of(const Experts& experts, const LayerOptions& options, std::span<const topology::Partition> partitions,
                   std::size_t workspace_limit) {
  const std::vector<GivenProjection> given = projections_of(experts);
  Outline outline{.phases = {PhaseKind::count, PhaseKind::prepare, PhaseKind::gate_up, PhaseKind::down, PhaseKind::sum},
                  .workers = workers_in(partitions),
                  .experts = experts.count,
                  .inputs = experts.hidden_size,
                  .first = outline_of(std::span(given).first(given.size() - 1), options, partitions),
                  .down = outline_of(std::span(given).last(1), options, partitions)};
  if (options.layout == Layout::in_place) add_paging(outline, PhaseKind::gate_up);
  outline.limits = chunk_limits_within(outline, workspace_needs(outline), workspace_limit_in_bytes(workspace_limit));
  return outline;
}

LoadedLayer::LoadedLayer(Engine& engine, const Experts& experts, const LayerOptions& options)
    : LoadedLayer(checked_and_mapped(experts, options), engine, options) {}

LoadedLayer::LoadedLayer(const Experts& experts, Engine& engine, const LayerOptions& options)
    : LoadedLayer(experts, engine, decide_for_layer(experts, options, engine)) {}

LoadedLayer::LoadedLayer(const Experts& experts, Engine& engine, const LayoutDecision& decision)
    : weights_(engine, decision.projections, decision.options, experts.owner),
      computation_{.kernels = &engine.kernels(),
                   .weights = &weights_,
                   .outline = outline_of(experts, decision.options, engine.partitions(), engine.workspace_limit()),
                   .activation = with_real_limit(experts.activation),
                   .router_weight_on_input = experts.router_weight_on_input,
                   .router_has_further_ids = experts.router_has_further_ids} {
  reloading_ = {.expert_map = decision.options.expert_map, .check_memory = decision.options.check_memory};
  if (!experts.warning.empty()) engine.warn(experts.warning);
  computation_.meter = engine.meters().add(experts.name, MeterList::Listed::at_once);
  finish_loading(engine, decision, experts.name);
  if (const std::shared_ptr<ahead::Coordinator> coordinator = engine.look_ahead()) {
    naming_errors(experts.name, [&] {
      computation_.target =
          &target_.emplace(coordinator, weights_, computation_.outline, experts, decision.options.expert_map);
    });
  }
}

LoadedLayer::LoadedLayer(Engine& engine, const GivenProjection& projection, const LayerOptions& options,
                         const std::string& name)
    : LoadedLayer(engine, decide_for_matrices(projection, options, engine), name) {}

LoadedLayer::LoadedLayer(Engine& engine, const LayoutDecision& decision, const std::string& name)
    : weights_(engine, decision.projections, decision.options, nullptr),
      computation_{.kernels = &engine.kernels(),
                   .weights = &weights_,
                   .outline = outline_of_matrices(decision.projections.front(), decision.options, engine)} {
  computation_.meter = engine.meters().add(name, MeterList::Listed::once_called);
  finish_loading(engine, decision, {});
}

void LoadedLayer::finish_loading(Engine& engine, const LayoutDecision& decision, const std::string& name) {
  const LayerOptions& options = decision.options;
  ledger_entry_ = decision.ledger_entry;
  extra_expert_bytes_ = extra_bytes_of_an_expert(decision);
  std::vector<const kernels::InputCodec*>& codecs = computation_.input_codecs;
  for (const HeldProjection& held : weights_.projections()) {
    const bool is_down = std::ssize(computation_.first) == computation_.outline.first.matrices;
    computation_.expert_bytes += held.shape.padded_rows() / kernels::kPanelRows * held.shape.panel_bytes();
    Operator made = engine.kernel_chooser().make_operator(held, is_down, options);
    if (is_down) {
      computation_.down = std::move(made);
      continue;
    }
    for (const KernelChoice& choice : computation_.first.emplace_back(std::move(made)).choices) {
      if (std::ranges::count(codecs, choice.input) == 0) codecs.push_back(choice.input);
    }
  }
  computation_.prefetch = engine.prefetch();
  if (PagePlacer* placer = weights_.placer()) follow_pages(computation_.outline, *placer, engine);
  plan_workspace(engine);
  if (options.check_memory) naming_errors(name, [&] { share_free_memory(engine, weights_.bytes()); });
  engine.make_room_for(computation_);
  weights_.fill(engine, options);  // This takes long, so everything else that can fail comes first.
}

void LoadedLayer::plan_workspace(Engine& engine) {
  const std::size_t whole = workspace_limit_in_bytes(engine.workspace_limit());
  const std::size_t limit = whole - std::min(whole, engine.kernel_chooser().buffer_bytes());
  computation_.workspace_limit = limit;
  computation_.needs = workspace_needs(computation_);
  computation_.outline.limits = chunk_limits_within(computation_.outline, computation_.needs, limit);
  if (workspace_bytes_within(computation_, 0) > limit) {
    engine.warn("the workspace limit is too small for this many threads: it is exceeded, and prompts are slow");
  }
}

// The workspaces become resident only when a long prompt comes, so the system counts them as free until then. Together
// they get three quarters of what the weights leave, and the program keeps the rest.
void LoadedLayer::share_free_memory(Engine& engine, std::size_t new_weights) const {
  const std::size_t own = workspace_bytes_within(computation_, computation_.workspace_limit);
  const std::optional<std::size_t> left =
      check_free_memory({.weights = new_weights,
                         .least_workspace = workspace_bytes_within(computation_, 0),
                         .most_workspace = std::max(own, engine.workspace_bytes())});
  if (!left) return;
  engine.workspace().allow(*left / 2);
  engine.workspace(true).allow(*left / 4);
}

void LoadedLayer::drop_experts(std::span<const int> dropped) {
  std::optional<ahead::Coordinator::Change> change;
  if (target_) change.emplace(*target_);
  weights_.drop(dropped);
}

void LoadedLayer::load_experts(Engine& engine, const Experts& source, std::span<const int> wanted) {
  const Experts experts = checked_and_mapped(source, {.expert_map = reloading_.expert_map, .check_memory = false});
  weights_.take(engine, projections_of(experts), wanted, [&](std::size_t bytes) {
    if (reloading_.check_memory) share_free_memory(engine, bytes);
  });
}

Layout LoadedLayer::layout() const {
  if (weights_.is_in_place()) return Layout::in_place;
  const bool is_widened = std::ranges::any_of(weights_.projections(), [](const HeldProjection& held) {
    const kernels::FormatInfo& nominal = kernels::format_info(held.store->nominal_format);
    return held.shape.format != &nominal && held.shape.format == &nominal.wide();
  });
  return is_widened ? Layout::widened : Layout::packed;
}

std::size_t LoadedLayer::extra_bytes() const {
  const Residency::View view(weights_.residency());
  std::size_t bytes = 0;
  for (int expert = 0; expert < experts(); ++expert) bytes += view.holds(expert) ? extra_expert_bytes_ : 0;
  return bytes;
}

void LoadedLayer::check(const Batch& batch, bool has_router_weights) const {
  validate(batch, has_router_weights);
  const Outline& outline = computation_.outline;
  check_overlaps(batch, has_router_weights, experts(), hidden_size(),
                 outline.has_down() ? outline.down.rows : outline.first.rows);
}

void LoadedLayer::check_ids(std::span<const int> ids) const {
  for (const int expert : ids) {
    if (expert >= -1 && expert <= experts()) continue;
    throw invalid_argument("there is no expert {} among the layer's {}", expert, experts());
  }
}

void LoadedLayer::expect(std::span<const int> likely) const {
  check_ids(likely);
  ahead::Expectation expectation;
  for (const int id : likely) {
    if (is_expert(id)) expectation.add(id);
  }
  if (ahead::Target* target = computation_.target) target->coordinator->expect(*target, expectation);
}

void LoadedLayer::fetch(std::span<const int> wanted) const {
  check_ids(wanted);
  Pager* pager = weights_.pager();
  if (pager == nullptr) return;
  const Residency::View view(weights_.residency());
  const auto is_here = [&](int expert) { return is_expert(expert) && view.holds(expert); };
  for (int projection = 0; projection < pager->projections(); ++projection) {
    for (const int expert : wanted) {
      if (!is_here(expert)) continue;
      if (projection == 0) weights_.files().check(expert);
      pager->fetch(expert, projection, topology::request_pages);
    }
  }
}

Experts LoadedLayer::unpack(int expert) const {
  const auto copies = std::make_shared<std::vector<UnpackedMatrix>>(unpack_expert(weights_, expert));
  Activation activation = computation_.activation;
  if (std::isinf(activation.limit) && std::isinf(detail::traits_of(activation.kind).usual_limit)) activation.limit = 0;
  return {.count = 1,
          .hidden_size = hidden_size(),
          .intermediate_size = intermediate_size(),
          .gate = activation.gated() ? copies->front().view() : Projection{},
          .up = (*copies)[copies->size() - 2].view(),
          .down = copies->back().view(),
          .activation = activation,
          .router_weight_on_input = computation_.router_weight_on_input,
          .owner = copies};
}

}  // namespace hostmoe::moe
