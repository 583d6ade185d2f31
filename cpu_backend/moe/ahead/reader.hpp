// One worker's way through the expected experts. It loads a byte of each cache line of its zones' shares, expert by
// expert. Prefetch instructions would not do, since the CPU drops most of them when so many come at once.
#pragma once

#include <array>
#include <cstddef>

#include "cpu_backend/moe/ahead/expectation.hpp"
#include "cpu_backend/moe/store/layer_weights.hpp"

namespace hostmoe::moe::ahead {

class Reader {
 public:
  // Whose shares it reads. The second is kNobody unless it reads for a neighbour too.
  using Workers = std::array<int, 2>;

  Reader() = default;

  // The weights and the zones must last for as long as it steps, and no expert may be dropped meanwhile.
  Reader(const LayerWeights& weights, const Zones& zones, const Expectation& expectation, Workers workers,
         std::size_t most_bytes)
      : weights_(&weights), zones_(&zones), expectation_(expectation), workers_(workers), room_(most_bytes) {}

  // Returns how many bytes it has read, which is 0 at the end.
  std::size_t step();

 private:
  // Runs of bytes of equal length, at equal distances. Only transposed weights have more than one.
  struct Runs {
    const std::byte* first = nullptr;
    std::size_t length = 0;
    std::size_t stride = 0;
    std::size_t count = 0;
  };

  static Runs runs_in(const kernels::Plane& plane, const std::byte* first_row, const std::byte* last_row);
  [[nodiscard]] Runs runs_of(int expert, const HeldProjection& held, const ZoneShare& share, bool of_scales) const;
  bool begin_next_share();

  const LayerWeights* weights_ = nullptr;
  const Zones* zones_ = nullptr;
  Expectation expectation_;
  Workers workers_{};
  std::size_t room_ = 0;

  std::size_t shares_begun_ = 0;
  Runs runs_;
  std::size_t at_ = 0;  // These count bytes as if the runs lay end to end.
  std::size_t end_ = 0;
};

}  // namespace hostmoe::moe::ahead
