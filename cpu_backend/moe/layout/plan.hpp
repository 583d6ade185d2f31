// The rules of Layout::automatic. They are a pure function of the model, the memory and the workers' speeds, so they
// can be tested for any machine, and serve the llama.cpp plug-in too. docs/internals/policies.md has them in words.
#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "hostmoe/options.hpp"
#include "hostmoe/weights.hpp"

namespace hostmoe::moe {

// What one worker achieves. Measuring takes time, so the plan asks only for what could change it.
struct Speeds {
  // The bytes that it reads from memory in a second, while all the others read too.
  std::function<double()> read_rate;

  // The seconds that it takes to multiply one token by one weight that is in its cache.
  std::function<double(Format, Layout)> arithmetic_seconds;
};

// Some weights of one format, at the size that they have in their source.
struct PlannedWeights {
  Format format;
  double bytes;

  // Someone else goes on reading the source, so all of a copy is extra memory. Otherwise only what widening adds is.
  bool source_stays = false;
};

// All of these are bytes.
struct MemoryOutlook {
  double free = 0;    // This counts the page cache as free.
  double wanted = 0;  // The model needs so much of that, to be resident at its source's size.
  double copied = 0;  // The copies made so far have taken so much,
  double extra = 0;   // and so much of it is beyond their sources' size.
  double addresses = std::numeric_limits<double>::infinity();  // So many more may be mapped, under `ulimit -v`.
  double scratch = 0;                                          // Measuring the read rate takes so much for a moment.
  std::optional<double> budget{};                              // The user's limit for `extra`.
  int ranks = 1;  // So many processes are loading as much into the same memory.

  // The program has not said which layers it will load, so it may well load far fewer than `wanted` assumes.
  bool is_guess = false;
};

// What a backend contributes to a plan. Of `memory`, only the scratch, budget and ranks are filled in.
struct LayoutAdvice {
  Speeds speeds;
  MemoryOutlook memory;
};

// Whether copies of so many more bytes leave the rest of the model enough room. If not, those weights stay in place.
bool has_room_for_copy(const MemoryOutlook& memory, double bytes);

// Chooses a layout for each of `now`, and keeps extra memory back for those of `later` that gain more from it. Weights
// whose source stays are in place unless they get some of it, and others are packed.
std::vector<Layout> choose_layouts(std::span<const PlannedWeights> now, std::span<const PlannedWeights> later,
                                   const MemoryOutlook& memory, const Speeds& speeds);

// The memory that the layout takes beyond what the weights take anyway.
double extra_bytes(const PlannedWeights& weights, Layout layout);

}  // namespace hostmoe::moe
