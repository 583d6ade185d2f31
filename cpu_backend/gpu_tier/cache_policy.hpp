// Which of one layer's experts the GPU should keep. It knows nothing of CUDA.
//
// Replacing the least recently used expert uploads one for each miss, and an upload costs the memory more than the CPU
// spends on the miss itself. So this goes by each expert's recent share of the tokens, and replaces one only if another
// is ahead of it by more than chance would explain.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace hostmoe::gpu_tier {

class Demand {
 public:
  Demand(int experts, int top_k) : shares_(experts), top_k_(top_k) {}

  // `slots` says how many have named each expert since the last time.
  void observe(std::span<const std::uint64_t> slots);

  // The share of recent tokens that chose the expert.
  [[nodiscard]] double of(int expert) const { return shares_[expert]; }

 private:
  std::vector<double> shares_;
  int top_k_;
};

struct Move {
  int expert = 0;
  int frame = 0;
};

class CachePolicy {
 public:
  // `candidates` are the experts that may be cached.
  CachePolicy(std::vector<int> candidates, int experts, int frames);

  [[nodiscard]] int frames() const { return static_cast<int>(occupants_.size()); }

  // Each frame's expert, or -1. While an upload is under way, its frame already names the newcomer.
  [[nodiscard]] std::span<const int> occupants() const { return occupants_; }

  // The frame in which kernels can read the expert.
  [[nodiscard]] std::optional<int> frame_of(int expert) const;

  // Returns the upload that is most worth its cost, if any is. Its frame serves no expert until `settle`.
  std::optional<Move> reserve(const Demand& demand);

  // Ends all reservations. If the uploads have not arrived, their frames are empty.
  void settle(bool have_arrived);

 private:
  static constexpr int kNone = -1;

  std::vector<int> candidates_;
  std::vector<int> frames_;     // This has each expert's frame, or kNone.
  std::vector<int> occupants_;  // This has each frame's expert, or kNone.
  std::vector<bool> is_reserved_;
};

}  // namespace hostmoe::gpu_tier
