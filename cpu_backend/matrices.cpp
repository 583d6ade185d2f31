#include "hostmoe/matrices.hpp"

#include <sys/mman.h>

#include <system_error>

#include "base/errors.hpp"
#include "cpu_backend/moe/export/unpack.hpp"
#include "cpu_backend/plugin_support.hpp"
#include "cpu_backend/state.hpp"

namespace hostmoe {

Matrices::Matrices(std::unique_ptr<State> state) : state_(std::move(state)) {}
Matrices::Matrices(Matrices&& other) noexcept = default;
Matrices& Matrices::operator=(Matrices&& other) noexcept = default;
Matrices::~Matrices() = default;

const Matrices::State& Matrices::state() const {
  if (!state_) throw invalid_argument("these Matrices have been moved from");
  state_->backend->origin.check();
  return *state_;
}

void Matrices::multiply(const Batch& batch) const { state().backend->run(*state_->loaded, batch, moe::Result::slots); }

// The store's memory belongs to the loaded layer, so the pointer that is handed over keeps all of that alive.
Projection Matrices::projection() const {
  const moe::HeldProjection& held = state().loaded->weights().projections().front();
  if (!held.store) return {.format = held.source->nominal_format, .source = {.rows = held.source}};
  return {.format = held.store->nominal_format, .source = {.store = {state_->loaded, held.store.get()}}};
}

const moe::LoadedLayer& detail::BackendState::loaded(const Matrices& matrices) { return *matrices.state().loaded; }

void detail::lock_in_memory(const Matrices& matrices) {
  for (const topology::Pages& pages : BackendState::loaded(matrices).weights().memory()) {
    if (mlock(pages.data(), pages.size()) != 0) {
      throw other_error("cannot lock {} bytes in memory: {}", pages.size(), std::generic_category().message(errno));
    }
  }
}

std::vector<std::byte> Matrices::unpack(int expert) const {
  return std::move(moe::unpack_expert(state().loaded->weights(), expert).front().rows);
}

}  // namespace hostmoe
