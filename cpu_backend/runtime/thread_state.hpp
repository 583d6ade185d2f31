// Settings that belong to a thread. A program may change those of its own threads as it likes, and that must reach
// neither our threads, nor our waits, nor the tiles that its threads run.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <cfenv>
#include <csignal>

namespace hostmoe::runtime {

// pthread_cancel unwinds a thread's stack, where the workers may be using a job. Within this scope it is put off.
class NoThreadCancel {
 public:
  NoThreadCancel() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous_); }
  NoThreadCancel(const NoThreadCancel&) = delete;
  NoThreadCancel& operator=(const NoThreadCancel&) = delete;
  ~NoThreadCancel() { pthread_setcancelstate(previous_, nullptr); }

 private:
  int previous_ = 0;
};

// Threads that start within this scope take no signal that is meant for the process. They still take those of their own
// faults, and a profiler's.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int own : {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP}) sigdelset(&blocked, own);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

// Tiles round the same way on every thread, whatever rounding or flush-to-zero mode a caller or a task has set. Only
// the modes are saved, since this is on the path of every phase.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    fegetmode(&previous_);
    fesetmode(FE_DFL_MODE);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { fesetmode(&previous_); }

 private:
  femode_t previous_{};
};

// The calling thread keeps its share of the CPU, but when it wakes it waits for the running thread's time slice to end.
inline void never_preempt_on_waking() {
  const sched_param unused{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &unused);
}

// The same within one scope. A thread for which the program has chosen another policy is left alone.
class NoPreemptingOnWaking {
 public:
  NoPreemptingOnWaking() {
    if (is_ordinary_) never_preempt_on_waking();
  }
  NoPreemptingOnWaking(const NoPreemptingOnWaking&) = delete;
  NoPreemptingOnWaking& operator=(const NoPreemptingOnWaking&) = delete;
  ~NoPreemptingOnWaking() {
    const sched_param unused{};
    if (is_ordinary_) pthread_setschedparam(pthread_self(), SCHED_OTHER, &unused);
  }

 private:
  bool is_ordinary_ = sched_getscheduler(0) == SCHED_OTHER;
};

}  // namespace hostmoe::runtime
