// Which of a layer's experts are here, where they are, and how often each has been asked for.
//
// Experts come and go while calls run, and a call must see one unchanging set of them without taking a lock. So each
// change starts a new version, and a call looks through a View, which shows the version in which it began. A change
// returns only when the views of the version before have ended, so no view is ever more than one version behind.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu_backend/runtime/wait_point.hpp"

namespace hostmoe::moe {

class Residency {
 public:
  // The weights of the experts that it holds stay readable. The residency must outlive it.
  class View {
   public:
    explicit View(const Residency& residency);
    View(const View& other);
    View& operator=(const View&) = delete;
    ~View();

    [[nodiscard]] const Residency& residency() const { return residency_; }

    // If the expert's latest change came after this view began, the view shows the opposite of the present state.
    [[nodiscard]] bool holds(int expert) const {
      const Presence presence = residency_.presences_[expert].load();
      return presence.since_version <= version_ ? presence.is_held : !presence.is_held;
    }

    // Throws Error unless there is such an expert and it is held.
    void require(int expert) const;

   private:
    const Residency& residency_;
    std::uint64_t version_;
  };

  Residency(int experts, std::span<const int> left_out);

  [[nodiscard]] int experts() const { return static_cast<int>(places_.size()); }

  // Throws Error unless there is such an expert.
  void check_id(int expert) const;

  // Without a view, the answer lasts only while nobody can drop experts.
  [[nodiscard]] bool holds(int expert) const { return presences_[expert].load().is_held; }

  // The expert's number among those that are held. If it changes, a view can still use the old one.
  [[nodiscard]] int place(int expert) const { return places_[expert].load(std::memory_order_acquire); }

  void count_hits(int expert, int count) const { hits_[expert].fetch_add(count, std::memory_order_relaxed); }

  // Resetting loses none that are counted meanwhile.
  [[nodiscard]] std::vector<std::uint64_t> hits(bool reset) const;

  // One thread at a time may use the functions below.

  [[nodiscard]] int held() const { return held_; }
  [[nodiscard]] std::vector<int> held_experts() const;

  void set_place(int expert, int place) { places_[expert].store(place, std::memory_order_release); }

  // Makes these experts held if they were not, and the reverse. Returns when no view shows anything earlier.
  void flip(std::span<const int> changed);

 private:
  struct Presence {
    bool is_held : 1;
    std::uint64_t since_version : 63;
  };
  static_assert(std::atomic<Presence>::is_always_lock_free);

  void leave(std::uint64_t version) const;

  std::vector<std::atomic<Presence>> presences_;
  std::vector<std::atomic<int>> places_;
  mutable std::vector<std::atomic<std::uint64_t>> hits_;
  int held_ = 0;

  alignas(runtime::kContendedAlignment) std::atomic<std::uint64_t> version_{0};
  mutable std::array<std::atomic<int>, 2> views_{};  // These count the views of even and of odd versions.
  mutable runtime::WaitPoint view_ended_;
};

}  // namespace hostmoe::moe
