#include "tests/integrations/llama/graphs.hpp"

#include <dlfcn.h>
#include <ggml-cpu.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>
#include <span>
#include <stdexcept>

#include "fixtures/reference.hpp"
#include "integrations/llama/hooks.hpp"
#include "tests/integrations/llama/stand_in_gpu.hpp"

namespace hostmoe::test {
namespace {

constexpr const char* kStockEnding = " in stock";

llama::Tally tally() {
  static void* const plugin = dlopen(HOSTMOE_PLUGIN, RTLD_NOW);
  return static_cast<const llama::Hooks*>(dlsym(plugin, "hostmoe_llama_hooks"))->tally();
}

ggml_context_ptr make_context() {
  return ggml_context_ptr(ggml_init({ggml_tensor_overhead() * 256 + ggml_graph_overhead(), nullptr, true}));
}

// Around `mean`, and the same for the same name.
void fill(Tensor tensor, float mean, float deviation) {
  std::mt19937 random(std::hash<std::string>()(tensor->name));
  std::normal_distribution normal(mean, deviation);
  std::vector<float> values(ggml_nelements(tensor));
  std::ranges::generate(values, [&] { return normal(random); });
  const std::vector<float> importance(tensor->ne[0], 1);
  std::vector<std::byte> bytes(ggml_nbytes(tensor));
  ggml_quantize_chunk(tensor->type, values.data(), bytes.data(), 0, ggml_nrows(tensor), tensor->ne[0],
                      importance.data());
  ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
}

ggml_backend_buffer_type_t host_type() {
  return stand_in_gpu() != nullptr ? ggml_backend_dev_host_buffer_type(stand_in_gpu()) : ggml_backend_cpu_buffer_type();
}

// Powers of two that bring each row's largest magnitude to 1/16 or below. llama.cpp's limit is higher, but is seldom
// met.
Tensor factors_for(ggml_context* context, Tensor rows) {
  const int width = static_cast<int>(rows->ne[0]);
  Tensor largest = ggml_pool_1d(context, ggml_abs(context, rows), GGML_OP_POOL_MAX, width, width, 0);
  Tensor exponent =
      ggml_scale(context, ggml_log(context, ggml_scale(context, largest, 16)), std::numbers::log2e_v<float>);
  exponent = ggml_clamp(context, ggml_ceil(context, exponent), 0, 127);
  return ggml_exp(context, ggml_scale(context, exponent, std::numbers::ln2_v<float>));
}

}  // namespace

ggml_backend_buffer_type_t choose_buffer_type(Tensor weight, Loading loading) {
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  std::vector<std::pair<ggml_backend_dev_t, ggml_backend_buffer_type_t>> choices;
  if (stand_in_gpu() != nullptr && loading != Loading::no_host) choices.emplace_back(stand_in_gpu(), host_type());
  const auto list_types = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts"));
  for (auto* type = list_types(cpu); loading != Loading::no_repack && *type != nullptr; ++type)
    choices.emplace_back(cpu, *type);
  choices.emplace_back(cpu, ggml_backend_cpu_buffer_type());

  const ggml_context_ptr context = make_context();
  Tensor asked = ggml_set_name(ggml_dup_tensor(context.get(), weight), weight->name);
  Tensor product =
      ggml_mul_mat_id(context.get(), asked, ggml_new_tensor_3d(context.get(), GGML_TYPE_F32, asked->ne[0], 2, 512),
                      ggml_new_tensor_2d(context.get(), GGML_TYPE_I32, 2, 512));
  for (const auto& [device, type] : choices) {
    const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(type, 0));
    asked->buffer = empty.get();
    if (ggml_backend_dev_supports_op(device, product)) return type;
  }
  throw std::runtime_error("no buffer takes the weight");
}

double difference(const Outcome& actual, const Outcome& expected) {
  return fixtures::relative_error(actual.values, std::vector<double>(expected.values.begin(), expected.values.end()));
}

Model::Model(Design chosen, bool with_plugin, Loading loading)
    : design(std::move(chosen)), with_plugin_(with_plugin), weights_(make_context()) {
  const auto add_projection = [&](const std::string& name, int columns, int rows) {
    add(name + ".weight", design.type, columns, rows, kExperts);
    add(name + ".weight.lora_a", GGML_TYPE_F32, columns, 4, kExperts);
    add(name + ".weight.lora_b", GGML_TYPE_F32, 4, rows, kExperts);
    add(name + ".scale", GGML_TYPE_F32, kExperts, 1, 1);
    add(name + ".bias", GGML_TYPE_F32, rows, kExperts, 1);
  };
  if (design.merged) add_projection("ffn_gate_up_exps", kHidden, 2 * kIntermediate);
  if (!design.merged) add_projection("ffn_gate_exps", kHidden, kIntermediate);
  if (!design.merged) add_projection("ffn_up_exps", kHidden, kIntermediate);
  add_projection("ffn_down_exps", kIntermediate, kHidden);
  ggml_set_name(ggml_new_tensor_2d(weights_.get(), GGML_TYPE_I32, 1, kExperts), "cpu_map");

  std::vector<Tensor> all;
  for (Tensor each = ggml_get_first_tensor(weights_.get()); each; each = ggml_get_next_tensor(weights_.get(), each)) {
    all.push_back(each);
    const bool is_asked_about = with_plugin_ && std::string(each->name).ends_with(".weight");
    if (is_asked_about && !ggml_backend_buft_is_host(choose_buffer_type(each, loading)))
      throw std::runtime_error("ggml would repack the experts");
  }
  buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(weights_.get(), host_type()));
  ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  for (Tensor each : all) {
    const std::string name = each->name;
    if (name == "cpu_map") {
      for (int expert = 0; expert < kExperts; ++expert) ggml_set_i32_1d(each, expert, expert % 2 == 0 ? expert : -1);
    } else if (name.ends_with(".scale") || name.ends_with(".bias")) {
      fill(each, name.ends_with(".scale") ? 1 : 0, 0.3F);
    } else if (design.has_zero_weights) {
      ggml_backend_tensor_memset(each, 0, 0, ggml_nbytes(each));
    } else {
      fill(each, 0, 1 / std::sqrt(static_cast<float>(each->ne[0])));
    }
    if (!with_plugin_) ggml_set_name(each, (name + kStockEnding).c_str());
  }
}

void Model::add(const std::string& name, ggml_type type, int columns, int rows, int count) {
  ggml_set_name(ggml_new_tensor_3d(weights_.get(), type, columns, rows, count), name.c_str());
}

Tensor Model::tensor(const std::string& name) const {
  return ggml_get_tensor(weights_.get(), (with_plugin_ ? name : name + kStockEnding).c_str());
}

Tensor Model::product(ggml_context* context, const std::string& name, Tensor input, Tensor ids, Tensor product_ids,
                      Tensor factors) const {
  Tensor result = ggml_mul_mat_id(context, tensor(name + ".weight"), input, product_ids);
  if (design.scaled) {
    Tensor scales = ggml_reshape_3d(context, tensor(name + ".scale"), 1, kExperts, 1);
    result = ggml_mul(context, result,
                      ggml_get_rows(context, ggml_repeat_4d(context, scales, 1, kExperts, ids->ne[1], 1), ids));
  }
  if (design.lora) {
    Tensor narrow = ggml_mul_mat_id(context, tensor(name + ".weight.lora_a"), input, ids);
    Tensor change = ggml_mul_mat_id(context, tensor(name + ".weight.lora_b"), narrow, ids);
    result = ggml_add(context, result, ggml_scale(context, change, 0.5F));
  }
  if (factors != nullptr) result = ggml_mul(context, result, factors);
  // The GPU's branch joins here, so that down's bias comes after it.
  if (design.cached && name == "ffn_down_exps") {
    result = ggml_add(context, ggml_get_tensor(context, "hits"), ggml_set_name(result, "misses"));
  }
  return design.biased ? ggml_add_id(context, result, tensor(name + ".bias"), ids) : result;
}

Tensor Model::layer(ggml_context* context, ggml_cgraph* graph, Tensor input, Tensor ids, Tensor weights) const {
  const std::int64_t tokens = ids->ne[1];
  input = ggml_reshape_3d(context, input, kHidden, 1, tokens);
  if (design.weight_on_input) {
    input = ggml_mul(context, ggml_repeat_4d(context, input, kHidden, design.slots, tokens, 1), weights);
  }
  Tensor picked = ids;
  if (design.cached) {
    ggml_build_forward_expand(graph,
                              ggml_set_name(ggml_repeat_4d(context, input, kHidden, design.slots, tokens, 1), "hits"));
    picked = ggml_get_rows(context, tensor("cpu_map"), ggml_cont_1d(context, ids, design.slots * tokens));
    picked = ggml_reshape_2d(context, picked, design.slots, tokens);
  }
  Tensor gate = nullptr;
  Tensor up = product(context, design.merged ? "ffn_gate_up_exps" : "ffn_up_exps", input, ids, picked);
  if (design.merged) {
    const auto half = [&, whole = up](int index) {
      return ggml_view_3d(context, whole, kIntermediate, design.slots, tokens, whole->nb[1], whole->nb[2],
                          index * whole->nb[1] / 2);
    };
    gate = half(0);
    up = half(1);
  } else if (design.gated) {
    gate = product(context, "ffn_gate_exps", input, ids, picked);
  }
  Tensor activated = ggml_set_name(design.activation(context, gate, ggml_set_name(up, "up")), "activated");
  Tensor factors = design.rescaled ? factors_for(context, activated) : nullptr;
  if (factors != nullptr) activated = ggml_div(context, activated, factors);
  Tensor slots = ggml_set_name(product(context, "ffn_down_exps", activated, ids, picked, factors), "down");
  if (!design.weight_on_input) slots = ggml_set_name(ggml_mul(context, slots, weights), "weighted");

  std::vector<Tensor> terms;
  for (int slot = 0; slot < design.summed_slots; ++slot) {
    terms.push_back(ggml_view_2d(context, slots, kHidden, tokens, slots->nb[2], slot * slots->nb[1]));
    ggml_build_forward_expand(graph, terms.back());
  }
  Tensor sum = terms.size() == 1 ? ggml_cont(context, terms[0]) : terms[0];
  for (std::size_t slot = 1; slot < terms.size(); ++slot) sum = ggml_add(context, sum, terms[slot]);
  ggml_build_forward_expand(graph, sum);
  return design.epilogue ? design.epilogue(context, sum) : sum;
}

Outcome Model::run(int tokens, const std::string& observed, int first_id) const {
  const ggml_context_ptr owner = make_context();
  ggml_context* context = owner.get();
  ggml_cgraph* graph = ggml_new_graph(context);
  const auto input = [](Tensor made, const char* name) {
    ggml_set_input(made);
    return ggml_set_name(made, name);
  };
  Tensor states = input(ggml_new_tensor_2d(context, GGML_TYPE_F32, kHidden, tokens), "states");
  Tensor ranking = input(ggml_new_tensor_2d(context, GGML_TYPE_I32, kExperts, tokens), "ranking");
  Tensor weights = input(ggml_new_tensor_3d(context, GGML_TYPE_F32, 1, design.slots, tokens), "weights");
  Tensor ids = ggml_view_2d(context, ranking, design.slots, tokens, ranking->nb[1], 0);
  Tensor normed = ggml_rms_norm(context, states, 1e-6F);
  ggml_build_forward_expand(graph, normed);
  Tensor output = ggml_add(context, layer(context, graph, normed, ids, weights), ggml_scale(context, states, 0.01F));
  ggml_set_output(output);
  ggml_build_forward_expand(graph, output);

  Outcome outcome{std::vector<float>(ggml_nelements(output))};
  const llama::Tally before = tally();
  {
    const ggml_backend_ptr cpu(ggml_backend_cpu_init());
    const ggml_backend_ptr gpu(stand_in_gpu() != nullptr ? ggml_backend_dev_init(stand_in_gpu(), nullptr) : nullptr);
    std::vector backends{gpu.get(), cpu.get()};
    std::erase(backends, nullptr);
    std::vector<ggml_backend_buffer_type_t> types;
    for (ggml_backend_t backend : backends) {
      types.push_back(backend == cpu.get() ? host_type() : ggml_backend_get_default_buffer_type(backend));
    }
    ggml_backend_cpu_set_n_threads(cpu.get(), design.threads);
    ggml_backend_cpu_set_abort_callback(
        cpu.get(), [](void* aborts) { return *static_cast<const bool*>(aborts); }, const_cast<bool*>(&design.aborts));
    const ggml_backend_sched_ptr scheduler(ggml_backend_sched_new(
        backends.data(), types.data(), static_cast<int>(backends.size()), 256, false, design.op_offload));
    for (Tensor node : {normed, output}) {
      if (gpu) ggml_backend_sched_set_tensor_backend(scheduler.get(), node, gpu.get());
    }
    const auto stops_at = [](Tensor node, bool asking, void* name) {
      return !asking || *static_cast<const std::string*>(name) == node->name;
    };
    if (!observed.empty()) {
      ggml_backend_sched_set_eval_callback(scheduler.get(), stops_at, const_cast<std::string*>(&observed));
    }
    if (!ggml_backend_sched_alloc_graph(scheduler.get(), graph)) throw std::runtime_error("no memory for the graph");

    fill(states, 0, 1);
    fill(weights, 0.5F, 0.2F);
    std::vector<std::int32_t> ranks(ggml_nelements(ranking));
    for (int i = 0; i < std::ssize(ranks); ++i) ranks[i] = (i + i / kExperts * 5) % kExperts;
    ranks[0] = first_id;
    ggml_backend_tensor_set(ranking, ranks.data(), 0, ggml_nbytes(ranking));
    outcome.status = ggml_backend_sched_graph_compute(scheduler.get(), graph);
    ggml_backend_tensor_get(output, outcome.values.data(), 0, ggml_nbytes(output));
    for (Tensor node : std::span(ggml_graph_nodes(graph), ggml_graph_n_nodes(graph))) {
      ggml_backend_t backend = ggml_backend_sched_get_tensor_backend(scheduler.get(), node);
      outcome.schedule.push_back(std::string(ggml_op_desc(node)) + " on " + ggml_backend_name(backend) +
                                 (node->buffer != nullptr && ggml_backend_buffer_get_type(node->buffer) == host_type()
                                      ? ", in host memory"
                                      : ""));
    }
  }
  outcome.whole_layers = static_cast<int>(tally().whole_layers - before.whole_layers);
  outcome.single_products = static_cast<int>(tally().single_products - before.single_products);
  return outcome;
}

}  // namespace hostmoe::test
