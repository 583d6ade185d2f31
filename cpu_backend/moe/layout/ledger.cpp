#include "cpu_backend/moe/layout/ledger.hpp"

#include <list>
#include <mutex>

namespace hostmoe::moe {
namespace {

struct Ledger {
  std::mutex mutex;
  std::map<int, std::list<Holdings>> by_model;  // The latest load comes first.
};

Ledger& ledger() {
  static auto* only = new Ledger;  // A program may destroy a layer after this library's destructors have run.
  return *only;
}

class LedgerEntry {
 public:
  LedgerEntry(int model_layers, Holdings holdings) : model_layers_(model_layers) {
    const std::lock_guard lock(ledger().mutex);
    std::list<Holdings>& loads = ledger().by_model[model_layers_];
    place_ = loads.insert(loads.begin(), std::move(holdings));
  }
  LedgerEntry(const LedgerEntry&) = delete;
  LedgerEntry& operator=(const LedgerEntry&) = delete;
  ~LedgerEntry() {
    const std::lock_guard lock(ledger().mutex);
    ledger().by_model[model_layers_].erase(place_);
  }

 private:
  int model_layers_;
  std::list<Holdings>::iterator place_;
};

}  // namespace

std::shared_ptr<const void> enter_in_ledger(int model_layers, Holdings holdings) {
  return std::make_shared<LedgerEntry>(model_layers, std::move(holdings));
}

Holdings read_ledger(int model_layers) {
  const std::lock_guard lock(ledger().mutex);
  Holdings sum;
  for (const auto& [layers, loads] : ledger().by_model) {
    std::size_t unfinished = layers == model_layers ? loads.size() % layers : 0;
    for (const Holdings& load : loads) {
      sum.in_place += load.in_place;
      sum.copied += load.copied;
      sum.extra += load.extra;
      sum.promised += load.promised;
      if (unfinished == 0) continue;
      --unfinished;
      for (const auto& [format, bytes] : load.loaded) sum.loaded[format] += bytes;
    }
  }
  return sum;
}

}  // namespace hostmoe::moe
