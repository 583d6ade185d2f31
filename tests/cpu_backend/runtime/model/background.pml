/* The background queue: Worker::serve on its outermost errand, and again on top of a background tile that gives way.
 *
 * A load has one tile for each worker, which only that worker can run. A call comes at any moment, and then a shutdown.
 * One of these macros chooses the call:
 *   SUBMITTED     nobody helps with it, and it too has a tile that only worker n can run, for each n
 *   CALLER        its caller replaces worker 0 and runs that worker's tile
 *   LATE_CALLER   the same, but the caller submits it first and waits later
 *   ENDLESS       like CALLER, but the caller's tile lasts until the load has ended
 * The assertions say that a load's step waits for the call, and for the caller to leave its core. Only ENDLESS has the
 * deadline that ends a pause, so in the others it cannot cover up a lost wake-up, which is an invalid end state.
 *
 * Sleeping is reduced to the promise that workers.pml checks: a sleeper tests its condition again after every wake-up
 * that follows its last test. Each BREAK_ macro removes one precaution. */

#define WORKERS 2
#define NOBODY WORKERS
#define CALLER_SEAT WORKERS

bool woken[WORKERS] = true, helper_woken[WORKERS + 1] = true; /* in Workplace::idle, and in Workplace::helpers */
bool call_tile[WORKERS], load_tile[WORKERS], call_runs, load_runs, caller_at_work, caller_has_left, stopping;
byte call_epoch, load_epoch, call_tiles_left, load_tiles_left, replaced = NOBODY;

/* A wake-up matters only to a thread that is waiting, so the flags are true at all other times. */
inline notify_helpers() { d_step { helper_woken[0] = true; helper_woken[1] = true; helper_woken[CALLER_SEAT] = true } }

/* Only worker 0 is ever replaced. */
inline wake_for_tiles() {
  if :: replaced != 0 -> woken[0] = true :: else fi;
  woken[1] = true
}

#define IS_RECALLED (replaced == 0 && (call_runs || load_runs) && !caller_at_work)

inline recall_if_needed() { if :: IS_RECALLED -> woken[0] = true :: else fi }

inline push_call() {
  call_runs = true;
  d_step { call_tile[0] = true; call_tile[1] = true; call_tiles_left = WORKERS; call_epoch++ }
  wake_for_tiles();
  notify_helpers()
}

inline post_load() {
  load_runs = true;
  d_step { load_tile[0] = true; load_tile[1] = true; load_tiles_left = WORKERS; load_epoch++ }
  wake_for_tiles();
#ifndef BREAK_LOAD_LEAVES_REPLACED_ASLEEP
  if :: replaced == 0 -> woken[0] = true :: else fi;
#endif
  notify_helpers();
  recall_if_needed()
}

inline end_call_tile() {
  if
  :: atomic { call_tiles_left == 1 -> call_tiles_left = 0 } call_runs = false; notify_helpers()
  :: atomic { call_tiles_left > 1 -> call_tiles_left-- }
  fi
}

#define MODELS(state) (state == RECALLED || state == FOREGROUND || state == BACKGROUND)
#define HAS_BACKGROUND_TILES (!gives_way && load_epoch != served_load)
#ifdef BREAK_IGNORE_CALLER
#define MUST_STAND_BY (replaced == me && !gives_way)
#else
#define MUST_STAND_BY (replaced == me && (!gives_way || caller_at_work))
#endif
#define ERRAND_IS_OVER (gives_way -> is_overdue || (!call_runs && !MUST_STAND_BY) : stopping)
#define HAS_WORK_IN(kind)                                      \
  ((kind == RECALLED && !gives_way && me == 0 && IS_RECALLED) || \
   (kind == FOREGROUND && call_epoch != served_call && !MUST_STAND_BY) || (kind == BACKGROUND && HAS_BACKGROUND_TILES))

#include "states.pml"

inline run_foreground_tiles() {
  if
  :: MUST_STAND_BY || HAS_BACKGROUND_TILES;
#ifdef BREAK_SERVED_THOUGH_LEFT
    served_call = call_epoch
#endif
  :: else ->
    atomic { has_tile = call_tile[me]; call_tile[me] = false; served_call = call_epoch }
    if :: has_tile -> has_tile = false; end_call_tile() :: else fi
  fi
}

/* Spin's timeout comes only when every thread is blocked. */
inline wait_for_another_state(is_woken) {
  do
  :: is_woken = false;
    next_state(state);
    if :: next != state -> break :: else fi;
    if
    :: is_woken
#if defined(ENDLESS) && !defined(BREAK_NO_DEADLINE)
    :: gives_way && timeout -> is_overdue = true
#endif
    fi
  od;
  atomic { next = 0; state = IDLE; is_woken = true }
}

inline give_way() {
  d_step { gives_way = true; state = IDLE; was_overtaken = call_runs; was_under_caller = replaced == me && caller_at_work }
#ifndef BREAK_NO_GIVING_WAY
  do
  :: next_state(state);
    state = next; next = 0;
    if
    :: state == FOREGROUND -> run_foreground_tiles()
    :: state == IDLE -> wait_for_another_state(helper_woken[me])
    :: state == STANDING_BY -> wait_for_another_state(woken[me])
    :: state == DONE -> break
    fi
  od;
  skip;
#endif
  d_step {
    assert(is_overdue || ((!was_overtaken || !call_runs) && (!was_under_caller || !caller_at_work)));
    gives_way = false; is_overdue = false; was_overtaken = false; was_under_caller = false; state = BACKGROUND
  }
}

inline run_background_tiles() {
  atomic { load_tile[me] = false; served_load = load_epoch }
  give_way();
  if
  :: atomic { load_tiles_left == 1 -> load_tiles_left = 0 } load_runs = false; notify_helpers()
  :: atomic { load_tiles_left > 1 -> load_tiles_left-- }
  fi
}

proctype Worker(byte me) {
  byte state = IDLE, next, steps, served_call, served_load;
  bool has_tile, gives_way, is_overdue, was_overtaken, was_under_caller;
  do
  :: next_state(state);
    state = next; next = 0;
    if
    :: atomic { state == RECALLED -> replaced = NOBODY }
    :: state == FOREGROUND -> run_foreground_tiles()
    :: state == BACKGROUND -> run_background_tiles()
    :: state == IDLE || state == STANDING_BY -> wait_for_another_state(woken[me])
    :: state == DONE -> break
    fi
  od
}

proctype Caller() {
#ifdef SUBMITTED
  push_call();
#else
  bool has_tile;
#ifdef LATE_CALLER
  push_call();
#endif
  caller_at_work = true;
  replaced = 0;
#ifndef LATE_CALLER
  push_call();
#endif
  atomic { has_tile = call_tile[0]; call_tile[0] = false }
#ifdef ENDLESS
  load_epoch == 1 && !load_runs || !has_tile;
#endif
  if :: has_tile -> has_tile = false; end_call_tile() :: else fi;
  do
  :: helper_woken[CALLER_SEAT] = false;
    if :: !call_runs -> break :: else -> helper_woken[CALLER_SEAT] fi
  od;
  atomic { helper_woken[CALLER_SEAT] = true; caller_at_work = false }
#ifndef BREAK_NO_NOTIFY_ON_LEAVING
  notify_helpers();
#endif
#ifndef BREAK_NO_RECALL
  recall_if_needed();
#endif
#endif
  caller_has_left = true
}

/* The loading thread, which then does what WorkerPool::shut_down does. */
init {
  atomic { run Worker(0); run Worker(1); run Caller() }
  post_load();
  caller_has_left && !call_runs;
#ifndef BREAK_STOP_BEFORE_LOAD_ENDS
  !load_runs;
#endif
  stopping = true;
  woken[0] = true;
  woken[1] = true;
  _nr_pr == 1;
  assert(!load_runs)
}
