// A model's routed experts and the memory that they take, found without reading their weights.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/open_model.hpp"
#include "hostmoe/options.hpp"

namespace hostmoe::advice {

// Layers that are alike.
struct LayerGroup {
  Experts experts;  // These are the first layer's.
  std::vector<int> layers;

  // Each layer takes so many bytes of new memory with the options, and about so many in the files.
  std::size_t memory = 0;
  std::size_t stored = 0;

  // Each layer has so many in memory as it computes, also if they are the file's pages.
  [[nodiscard]] double bytes() const { return static_cast<double>(memory > 0 ? memory : stored); }
  [[nodiscard]] int count() const { return static_cast<int>(layers.size()); }
};

struct RefusedLayer {
  int layer;
  std::string cause;
};

struct Survey {
  std::vector<LayerGroup> groups{};
  std::vector<RefusedLayer> refused{};
  std::set<std::string> warnings{};
  std::optional<int> top_k{};

  void add(int layer, const Experts& experts, const LayerOptions& options);

  // How many of a layer's experts a token uses. It is 1 if the model does not say.
  [[nodiscard]] int used_in(const LayerGroup& group) const;

  [[nodiscard]] int layers() const;

  // These add up the groups' figures of the same names, over all layers.
  [[nodiscard]] std::size_t memory() const;
  [[nodiscard]] double stored() const;
  [[nodiscard]] double bytes() const;

  // The share of the stored bytes that one token reads.
  [[nodiscard]] double token_share() const;

  // Throws Error with the first cause, if there is one.
  void check_none_refused() const;
};

// Throws Error, with the model's reason, if there are no layers.
Survey survey_of(const checkpoint::OpenModel& opened, const std::vector<int>& layers,
                 const std::optional<Activation>& activation, const LayerOptions& options);

}  // namespace hostmoe::advice
