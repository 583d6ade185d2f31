// Layer::forward, with no option set.
#include <optional>

#include "bench/compare/contestant.hpp"
#include "bench/interfaces/experts.hpp"

namespace {

using namespace hostmoe;

std::optional<Backend> backend;

class CppContestant final : public Contestant {
 public:
  explicit CppContestant(const EngineLayer& from)
      : layer_(backend.value().load(bench::experts_of(from))), top_k_(from.top_k) {}

  void prepare(const EngineCall& call) override {
    batch_ = {call.tokens, top_k_, call.hidden_states, call.expert_ids, call.router_weights, call.output};
  }

  void run() override { layer_.forward(batch_); }

 private:
  Layer layer_;
  int top_k_;
  Batch batch_;
};

}  // namespace

void engine_start() { backend.emplace(); }

std::unique_ptr<Contestant> make_contestant(const EngineLayer& layer) { return std::make_unique<CppContestant>(layer); }
