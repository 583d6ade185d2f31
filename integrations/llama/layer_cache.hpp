// Only a graph says how a layer's weights combine, so its Layer is made when one first does. It shares their memory.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "hostmoe/hostmoe.hpp"
#include "integrations/llama/weights.hpp"

namespace hostmoe::llama {

// All that a Layer depends on.
struct Recipe {
  struct Step {
    std::shared_ptr<const Held> held{};
    int index = 0;                // among the projections of a merged tensor
    std::vector<float> scales{};  // by value, since they need not lie in a buffer that we watch
    const float* bias = nullptr;  // for the rows of all projections

    bool operator==(const Step&) const = default;
  };

  std::uint64_t biases_version = 0;
  int count = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  Step gate{};
  Step up{};
  Step down{};
  ActivationKind activation = ActivationKind::swiglu;
  float limit = 0;
  float alpha = 0;

  bool operator==(const Recipe&) const = default;
};

struct CachedLayer {
  Layer layer;
  bool has_router;
};

class LayerCache {
 public:
  std::shared_ptr<const CachedLayer> find_or_load(const Graph& graph, const Tensor& down, const Recipe& recipe);

 private:
  struct Entry {
    Recipe recipe;
    std::shared_ptr<const CachedLayer> layer;
  };

  std::mutex mutex_;

  // A layer has several recipes if the scheduler cuts its graph at other nodes for other batches. The newest is last.
  std::map<const void*, std::deque<Entry>> by_down_;
};

}  // namespace hostmoe::llama
