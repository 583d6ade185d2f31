// hostmoe as a contestant. A configuration is a layout.
#include <array>
#include <optional>
#include <vector>

#include "base/errors.hpp"
#include "bench/compare/contestant.hpp"
#include "bench/layer/ceilings.hpp"
#include "hostmoe/hostmoe.hpp"
#include "settings/environment.hpp"
#include "sources/source.hpp"

namespace {

using namespace hostmoe;

class OwnContestant final : public Contestant {
 public:
  explicit OwnContestant(const EngineLayer& from)
      : backend_({.threads = from.threads}), layer_(load(from)), top_k_(from.top_k) {}

  void prepare(const EngineCall& call) override {
    batch_ = {call.tokens, top_k_, call.hidden_states, call.expert_ids, call.router_weights, call.output};
  }

  void run() override { layer_.forward(batch_); }

 private:
  Layer load(const EngineLayer& from) {
    const std::optional<Format> format = find_format(from.format);
    if (!format) throw other_error("no such format");
    const auto view = [&](const EngineMatrix& matrix, int rows, int columns, std::vector<float>& scales) {
      if (matrix.scale != 1) scales.assign(from.experts, matrix.scale);
      // As a checkpoint gives them, since Projection::data refuses experts that overlap.
      const Projection overlapping{*format, {matrix.rows, matrix.expert_stride}, matrix.expert_stride};
      return Projection{.format = *format,
                        .scales = scales,
                        .source = {sources::source_of(overlapping, from.experts, rows, columns)}};
    };
    return backend_.load(
        {from.experts, from.hidden, from.intermediate, view(from.gate, from.intermediate, from.hidden, scales_[0]),
         view(from.up, from.intermediate, from.hidden, scales_[1]),
         view(from.down, from.hidden, from.intermediate, scales_[2])},
        {.layout = settings::parse<Layout>(from.configuration), .from_environment = FromEnvironment::nothing()});
  }

  std::array<std::vector<float>, 3> scales_;
  Backend backend_;
  Layer layer_;
  int top_k_;
  Batch batch_;
};

}  // namespace

std::unique_ptr<Contestant> make_contestant(const EngineLayer& layer) { return std::make_unique<OwnContestant>(layer); }

HOSTMOE_ENGINE_API double read_bytes_per_second(int threads) {
  static const bench::CeilingProbe probe(Backend({.threads = threads}).info().workers);
  return probe.read_bytes_per_second();
}
