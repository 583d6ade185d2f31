#include "cpu_backend/moe/store/source_files.hpp"

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace hostmoe::moe {

SourceFiles::SourceFiles(std::span<const sources::RowSource* const> sources, int experts) {
  if (sources.empty()) return;
  std::unordered_map<const void*, unsigned> known;
  starts_.push_back(0);
  for (int expert = 0; expert < experts; ++expert) {
    for (const sources::RowSource* source : sources) {
      for (sources::SourceFile& file : source->files(expert)) {
        const auto [entry, is_new] = known.try_emplace(file.identity, files_.size());
        if (is_new) files_.emplace_back(std::move(file)).survive_faults();
        if (std::count(numbers_.begin() + starts_.back(), numbers_.end(), entry->second) == 0)
          numbers_.push_back(entry->second);
      }
    }
    starts_.push_back(static_cast<unsigned>(numbers_.size()));
  }
}

void SourceFiles::check_new_files(int expert, Checked& checked) const {
  for (const unsigned number : std::span(numbers_).subspan(starts_[expert], starts_[expert + 1] - starts_[expert])) {
    if (number < checked.size()) {
      if (checked[number]) continue;
      checked.set(number);
    }
    files_[number].check_unchanged();
  }
}

}  // namespace hostmoe::moe
