// For a WorkerPool that runs only jobs.
#pragma once

#include "cpu_backend/runtime/task_source.hpp"

namespace hostmoe::test {

class NoTasks final : public runtime::TaskSource {
  [[nodiscard]] bool has_task() const override { return false; }
  bool run_some(int /*worker*/) override { return false; }
  [[nodiscard]] bool holds_turn(int /*worker*/) const override { return false; }
  void await_job(int /*worker*/, const runtime::Job& /*job*/) override {
    throw Error(ErrorKind::other, "only a task waits for a job");
  }
  void finish() override {}
};

}  // namespace hostmoe::test
