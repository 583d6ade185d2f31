#include "cpu_backend/tasks/task.hpp"

namespace hostmoe::tasks {

bool Task::try_run(int worker, bool is_cancelled) {
  if (std::int16_t nobody = kNobody; !worker_.compare_exchange_strong(nobody, static_cast<std::int16_t>(worker))) {
    return false;
  }
  try {
    if (is_cancelled) {
      callable_.reset();
      throw runtime::cancelled_error();
    }
    callable_->run();
  } catch (...) {
    error_ = std::current_exception();
  }
  done_.store(true);
  if (WaitPoint* sleepers = sleepers_.load()) sleepers->notify_all();
  return true;
}

void Task::wait() {
  const auto is_done = [this] { return done(); };
  SpinBudget budget(spin_);
  if (done() || WaitPoint::spin(budget, Clock::now(), is_done)) return;
  auto made = std::make_unique<WaitPoint>();
  WaitPoint* point = nullptr;
  if (sleepers_.compare_exchange_strong(point, made.get())) point = made.release();
  point->sleep(is_done);
}

}  // namespace hostmoe::tasks
