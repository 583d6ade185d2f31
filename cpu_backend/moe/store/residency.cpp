#include "cpu_backend/moe/store/residency.hpp"

#include "base/errors.hpp"

namespace hostmoe::moe {

// A change that came between the two loads may not have waited for this view, so it starts again.
Residency::View::View(const Residency& residency) : residency_(residency), version_(residency.version_.load()) {
  for (residency.views_[version_ % 2].fetch_add(1); residency.version_.load() != version_;) {
    residency.leave(std::exchange(version_, residency.version_.load()));
    residency.views_[version_ % 2].fetch_add(1);
  }
}

Residency::View::View(const View& other) : residency_(other.residency_), version_(other.version_) {
  residency_.views_[version_ % 2].fetch_add(1);
}

Residency::View::~View() { residency_.leave(version_); }

void Residency::View::require(int expert) const {
  residency_.check_id(expert);
  if (!holds(expert)) throw invalid_argument("expert {} was left out of the layer, or dropped", expert);
}

Residency::Residency(int experts, std::span<const int> left_out)
    : presences_(experts), places_(experts), hits_(experts) {
  for (auto& presence : presences_) presence.store({true, 0});
  for (const int expert : left_out) presences_[expert].store({false, 0});
  for (const int expert : held_experts()) set_place(expert, held_++);
}

void Residency::check_id(int expert) const {
  if (expert < 0 || expert >= experts()) throw invalid_argument("there is no expert {} among {}", expert, experts());
}

std::vector<std::uint64_t> Residency::hits(bool reset) const {
  std::vector<std::uint64_t> counts;
  counts.reserve(hits_.size());
  for (auto& count : hits_) counts.push_back(reset ? count.exchange(0) : count.load());
  return counts;
}

std::vector<int> Residency::held_experts() const {
  std::vector<int> held;
  for (int expert = 0; expert < experts(); ++expert) {
    if (holds(expert)) held.push_back(expert);
  }
  return held;
}

void Residency::flip(std::span<const int> changed) {
  const std::uint64_t before = version_.load();
  for (const int expert : changed) {
    const bool comes = !holds(expert);
    presences_[expert].store({comes, before + 1});
    held_ += comes ? 1 : -1;
  }
  version_.store(before + 1);
  view_ended_.sleep([&] { return views_[before % 2].load() == 0; });
}

void Residency::leave(std::uint64_t version) const {
  if (views_[version % 2].fetch_sub(1) == 1) view_ended_.notify_all();
}

}  // namespace hostmoe::moe
