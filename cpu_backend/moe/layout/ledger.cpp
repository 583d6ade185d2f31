#include "cpu_backend/moe/layout/ledger.hpp"

#include <mutex>
#include <tuple>

namespace hostmoe::moe {
namespace {

struct Ledger {
  std::mutex mutex;
  std::map<int, Holdings> by_model;
};

Ledger& ledger() {
  static auto* only = new Ledger;  // A program may destroy a layer after this library's destructors have run.
  return *only;
}

void add_totals(Holdings& sum, const Holdings& more, int sign) {
  sum.in_place += sign * more.in_place;
  sum.copied += sign * more.copied;
  sum.extra += sign * more.extra;
}

// The amounts are whole numbers, so taking them away again leaves no rounding error behind.
class LedgerEntry {
 public:
  LedgerEntry(int model_layers, Holdings holdings) : model_layers_(model_layers), holdings_(std::move(holdings)) {
    add(1);
  }
  LedgerEntry(const LedgerEntry&) = delete;
  LedgerEntry& operator=(const LedgerEntry&) = delete;
  ~LedgerEntry() { add(-1); }

 private:
  void add(int sign) const {
    const std::lock_guard lock(ledger().mutex);
    Holdings& sum = ledger().by_model[model_layers_];
    for (const auto& [format, bytes] : holdings_.loaded) sum.loaded[format] += sign * bytes;
    sum.loads += sign * holdings_.loads;
    add_totals(sum, holdings_, sign);
  }

  int model_layers_;
  Holdings holdings_;
};

}  // namespace

std::shared_ptr<const void> enter_in_ledger(int model_layers, Holdings holdings) {
  return std::make_shared<LedgerEntry>(model_layers, std::move(holdings));
}

Holdings read_ledger(int model_layers) {
  const std::lock_guard lock(ledger().mutex);
  Holdings sum;
  for (const auto& [layers, holdings] : ledger().by_model) {
    if (layers == model_layers) std::tie(sum.loaded, sum.loads) = std::tie(holdings.loaded, holdings.loads);
    add_totals(sum, holdings, 1);
  }
  return sum;
}

}  // namespace hostmoe::moe
