// All that looking ahead knows of one layer.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "cpu_backend/moe/ahead/governor.hpp"
#include "cpu_backend/moe/ahead/guess.hpp"
#include "cpu_backend/moe/store/layer_weights.hpp"

namespace hostmoe::moe::ahead {

class Coordinator;

class Target {
 public:
  // The weights must outlive it, and be complete. See PackedRouter for the rest.
  Target(std::shared_ptr<Coordinator> shared, const LayerWeights& held, const Outline& outline, const Experts& experts,
         std::span<const int> expert_map);
  Target(const Target&) = delete;
  Target& operator=(const Target&) = delete;

  // It waits until no worker reads the weights.
  ~Target();

  const std::shared_ptr<Coordinator> coordinator;
  const LayerWeights& weights;
  const Zones zones;

 private:
  friend class Coordinator;

  // Leaves out the experts that the next call will not compute here.
  [[nodiscard]] Expectation without_absent(const Expectation& expectation, bool is_own_guess) const;

  // Learns from a call that has used these experts, and returns how many of them had been expected.
  int compare(const Expectation& expectation, std::span<const ExpertRoutes> used, bool has_unused_slots);
  void note_skipped(const std::uint8_t* mask);

  // Guesses that are mostly wrong, as for a model's first layer, are still made and compared, but not read.
  [[nodiscard]] bool is_guessed_well() const { return hit_rate_ >= 0.25F; }

  Guess& guess_;
  std::optional<Predictor> predictor_;  // It belongs to whoever takes a step of the Guess.

  // The coordinator's mutex guards the rest.
  Target* following_ = nullptr;
  std::uint64_t following_since_ = 0;  // See Coordinator::order_.
  int changes_under_way_ = 0;
  std::optional<bool> is_allowed_;  // This is the governor's answer for the next call, once it has been asked.
  Governor::Pair pair_;
  float hit_rate_ = 1;
  std::vector<std::uint8_t> skipped_;  // This is the last call's mask, or empty.

  // A runtime that computes some experts on its GPU may pass -1 for them. This counts, for each expert, the times in a
  // row that it was guessed and such a call then came without it.
  std::vector<std::uint8_t> absences_;
};

}  // namespace hostmoe::moe::ahead
