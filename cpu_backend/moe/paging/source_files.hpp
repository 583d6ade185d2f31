// The files that a layer goes on reading after its load, and which experts lie in each.
//
// A write sets a file's time of modification before it changes any byte. So if a check finds the old time after some
// rows have been read, those rows were the old ones. A check is a system call for each file, so a call checks only
// those of its own experts.
#pragma once

#include <bitset>
#include <functional>
#include <span>
#include <vector>

#include "sources/source.hpp"

namespace hostmoe::moe {

// Any number of threads may use it at once. Checks allocate nothing, and throw Error, naming the file, if one has
// changed.
class SourceFiles {
 public:
  SourceFiles() = default;

  // From now on, a page of these files that cannot be read fails their next check, and does not end the process.
  SourceFiles(std::span<const sources::Source* const> sources, int experts);

  void check(int expert) const { check(std::span(&expert, 1), std::identity()); }

  // `expert_of` gives each item's expert.
  template <class Items, class ExpertOf>
  void check(const Items& items, ExpertOf expert_of) const {
    if (files_.empty()) return;
    Checked checked;
    for (const auto& item : items) check_new_files(std::invoke(expert_of, item), checked);
  }

 private:
  using Checked = std::bitset<1024>;  // Files beyond so many are checked once for each expert.

  void check_new_files(int expert, Checked& checked) const;

  std::vector<const io::InputFile*> files_;

  // An expert's files are those whose numbers lie from its start to the next expert's.
  std::vector<unsigned> numbers_;
  std::vector<unsigned> starts_;
};

}  // namespace hostmoe::moe
