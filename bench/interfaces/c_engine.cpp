// hostmoe_layer_forward, with no option set.
#include <stdexcept>

#include "bench/compare/contestant.hpp"
#include "hostmoe/hostmoe.h"

namespace {

hostmoe_backend* backend;
hostmoe_error last_error;

void check(hostmoe_status status) {
  if (status != HOSTMOE_OK) throw std::runtime_error(last_error.message);
}

template <class Struct>
Struct zeroed() {
  Struct made{};
  made.size = sizeof made;
  return made;
}

class CContestant final : public Contestant {
 public:
  explicit CContestant(const EngineLayer& from) {
    const auto describe = [&](const EngineMatrix& matrix) {
      auto projection = zeroed<hostmoe_projection>();
      projection.format = from.format;
      projection.data = matrix.rows;
      projection.data_bytes = from.experts * matrix.expert_stride;
      return projection;
    };
    const hostmoe_projection gate = describe(from.gate);
    const hostmoe_projection up = describe(from.up);
    const hostmoe_projection down = describe(from.down);
    auto experts = zeroed<hostmoe_experts>();
    experts.count = from.experts;
    experts.hidden_size = from.hidden;
    experts.intermediate_size = from.intermediate;
    experts.gate = &gate;
    experts.up = &up;
    experts.down = &down;
    check(hostmoe_layer_load(backend, &experts, nullptr, &layer_, &last_error));
    batch_.top_k = from.top_k;
  }
  CContestant(const CContestant&) = delete;
  CContestant& operator=(const CContestant&) = delete;
  ~CContestant() override { hostmoe_layer_destroy(layer_); }

  void prepare(const EngineCall& call) override {
    batch_.tokens = call.tokens;
    batch_.hidden_states = call.hidden_states;
    batch_.expert_ids = call.expert_ids;
    batch_.router_weights = call.router_weights;
    batch_.output = call.output;
  }

  void run() override { check(hostmoe_layer_forward(layer_, &batch_, &last_error)); }

 private:
  hostmoe_layer* layer_ = nullptr;
  hostmoe_batch batch_ = zeroed<hostmoe_batch>();
};

}  // namespace

void engine_start() { check(hostmoe_backend_create(nullptr, &backend, &last_error)); }

std::unique_ptr<Contestant> make_contestant(const EngineLayer& layer) { return std::make_unique<CContestant>(layer); }
