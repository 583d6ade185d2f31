/* WaitPoint::sleep and notify_all, down to the mutex and the condition variable, with one step for each atomic access.
 * A lost wake-up leaves a sleeper blocked for good, which Spin reports as an invalid end state.
 *
 * Each BREAK_ macro removes one precaution. */

#define SLEEPERS 2
#define NOTIFIERS 2

byte changes;
bool has_sleepers;
bool mutex;
bool queued[SLEEPERS]; /* on the condition variable */

inline lock() { atomic { !mutex -> mutex = true } }
inline unlock() { mutex = false }

/* Sleeper n needs n + 1 changes, so one of them may have to sleep twice. */
#define HOLDS (changes > me)

proctype Sleeper(byte me) {
  if
  :: HOLDS /* seen while spinning */
  :: true ->
    lock();
    do
    ::
#ifdef BREAK_CHECK_BEFORE_FLAG
      if :: HOLDS -> break :: else fi;
      has_sleepers = true;
#else
      has_sleepers = true;
      if :: HOLDS -> break :: else fi;
#endif
      atomic { queued[me] = true; unlock() }
      !queued[me];
      lock()
    od;
    unlock()
  fi
}

proctype Notifier() {
  bool was;
  byte i;
  changes++;
  if
  :: has_sleepers ->
#ifdef BREAK_CLEAR_FLAG_LATE
    was = true;
#else
    atomic { was = has_sleepers; has_sleepers = false }
#endif
    if
    :: was ->
#ifndef BREAK_NO_MUTEX
      lock();
      unlock();
#endif
      d_step { for (i : 0 .. SLEEPERS - 1) { queued[i] = false } }
#ifdef BREAK_CLEAR_FLAG_LATE
      has_sleepers = false
#endif
    :: else
    fi
  :: else
  fi
}

/* A condition variable may wake a sleeper for no reason, but nothing may depend on that. */
proctype Spurious() {
  if
  :: queued[0] = false
  :: queued[1] = false
  :: skip
  fi
}

init {
  byte n;
  atomic {
    for (n : 0 .. SLEEPERS - 1) { run Sleeper(n) }
    for (n : 1 .. NOTIFIERS) { run Notifier() }
    run Spurious()
  }
}
