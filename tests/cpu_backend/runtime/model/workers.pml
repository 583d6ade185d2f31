/* IdleWorkers, StandIn and Worker::serve on its outermost errand: who sleeps, and who wakes whom. A WaitPoint is
 * reduced to the promise that wait_point.pml checks: a sleeper tests its condition again after every notification that
 * follows its last test.
 *
 * The work can finish only if every worker that it needs wakes, so a lost wake-up is an invalid end state. One of these
 * macros chooses it:
 *   TILES   a job with a tile that only worker n can run, for each n, submitted by a caller who does not help
 *   TASKS   two tasks, neither of which ends until both have begun
 *   CALLER  a caller takes worker 0's place for one job, while another thread submits a second
 *   ASIDE   worker 0 has left its core to a GPU's thread, and a task waits for a job with a tile that anyone can run
 * STOP adds a shutdown at the end. Each BREAK_ macro removes one precaution. */

#define NOBODY (WORKERS)

bool asleep[WORKERS], owed[WORKERS], looking[WORKERS], notified[WORKERS] = true;
bool tile[WORKERS], is_in_task[WORKERS], stopping, caller_at_work;
byte epoch, tiles_left, accepted, finished, queued_tasks, begun_tasks, replaced = NOBODY;

/* What the chosen work cannot touch is left out, or the states would not fit the memory. */
#if defined(TASKS) || defined(ASIDE)
#define LOOKING(value) looking[me] = value
#else
#define LOOKING(value) skip
#endif

inline wake(whom) {
  atomic { woke = asleep[whom]; asleep[whom] = false }
  if :: woke -> notified[whom] = true :: else fi
}

#define BLOCK 2

inline wake_if_owed(whom) {
  atomic { woke = whom < WORKERS && owed[whom]; if :: woke -> owed[whom] = false :: else fi }
  if :: woke -> wake(whom) :: else fi
}

inline relay(worker) {
  for (i : 1 .. BLOCK) { wake_if_owed(worker / BLOCK * BLOCK + (worker + i) % BLOCK) }
  atomic { i = 0; woke = false }
}

/* The sets are words, each read or written in one step. */
inline wake_all(near, except) {
  for (block : 0 .. (WORKERS - 1) / BLOCK) {
    d_step {
      for (i : 0 .. WORKERS - 1) { sleepers = sleepers | ((asleep[i] && i != except && i / BLOCK == block) << i) }
      i = 0
    }
    d_step {
      for (i : 0 .. WORKERS - 1) {
        if :: (sleepers >> i & 1) && !owed[i] -> owed[i] = true; needed = true :: else fi
      }
      i = 0; sleepers = 0
    }
    if
    :: needed && near / BLOCK == block -> atomic { needed = false; owes_own_block = true }
    :: needed && near / BLOCK != block ->
      needed = false;
      for (i : block * BLOCK .. block * BLOCK + BLOCK - 1) { wake_if_owed(i); if :: woke -> break :: else fi }
      atomic { i = 0; woke = false }
    :: else
    fi
  }
  if :: owes_own_block -> atomic { owes_own_block = false; block = 0 } relay(near) :: else -> block = 0 fi
}

inline wake_one(near) {
  for (i : 0 .. WORKERS - 1) {
    if
    :: i != near && !asleep[i] ->
#ifdef BREAK_TRUST_ANY_AWAKE
      break
#else
      if :: looking[i] -> break :: else fi
#endif
    :: else
    fi
  }
  if
  :: i == WORKERS ->
    for (i : 1 .. WORKERS) {
      wake((near + i) % WORKERS);
      if :: woke -> break :: else fi
    }
  :: else
  fi;
  atomic { i = 0; woke = false }
}

inline pass_on_need(near) {
#ifdef BREAK_KEEP_NEED
  skip
#else
  if :: queued_tasks > 0 -> wake_one(near) :: else fi
#endif
}

inline check_needs_every_worker() {
  if :: accepted > finished -> needed = !caller_at_work :: else -> needed = false fi;
#ifdef ASIDE
  for (i : 0 .. WORKERS - 1) {
#ifdef BREAK_TRUST_BUSY_WORKER
    if :: replaced != i -> needed = false :: else fi
#else
    if :: replaced != i -> needed = needed && is_in_task[i] :: else fi
#endif
  }
  i = 0
#endif
}

inline recall_if_needed() {
  resting = replaced;
  check_needs_every_worker();
  if :: resting != NOBODY && needed -> wake(resting) :: else fi;
  atomic { resting = 0; needed = false; woke = false }
}

#ifdef ASIDE
#define TILE_COUNT 1
#else
#define TILE_COUNT WORKERS
#endif

inline publish(near) {
  d_step { for (i : 0 .. TILE_COUNT - 1) { tile[i] = true }; tiles_left = TILE_COUNT; i = 0 }
#ifdef BREAK_WAKE_BEFORE_PUBLISHING
  wake_all(near, replaced);
  epoch++
#else
  epoch++;
  resting = replaced;
  wake_all(near, resting);
  resting = 0
#endif
}

/* Whoever ends a job's last tile starts the next job. */
inline run_tile(seat) {
  atomic { mine = tile[seat % TILE_COUNT]; tile[seat % TILE_COUNT] = false }
  if :: mine -> atomic { tiles_left--; mine = tiles_left == 0 } :: else fi;
  if :: mine -> atomic { finished++; mine = accepted > finished } :: else fi;
  if :: mine -> mine = false; publish(seat) :: else fi
}

inline submit(near) {
  atomic { mine = accepted == finished; accepted++; turn = accepted }
  if :: mine -> mine = false; publish(near) :: else fi
}

inline run_tasks() {
  atomic { mine = queued_tasks > 0; queued_tasks = queued_tasks - mine }
  if
  :: mine ->
#ifdef ASIDE
    is_in_task[me] = true;
    pass_on_need(me);
#ifndef BREAK_NO_RECALL_AT_TASK
    recall_if_needed();
#endif
    finished == 1;
    is_in_task[me] = false
#else
    pass_on_need(me);
    begun_tasks++;
    begun_tasks == 2
#endif
  :: else
  fi
}

#if defined(TILES)
#define MODELS(state) (state == FOREGROUND)
#elif defined(TASKS)
#define MODELS(state) (state == IN_TASK)
#elif defined(CALLER)
#define MODELS(state) (state == RECALLED || state == FOREGROUND)
#else
#define MODELS(state) (state == RECALLED || state == FOREGROUND || state == IN_TASK)
#endif

#ifdef BREAK_TRUST_BUSY_WORKER
#define CAN_DO_WITHOUT_ME true
#elif defined(ASIDE)
#define CAN_DO_WITHOUT_ME (!is_in_task[1 - me])
#else
#define CAN_DO_WITHOUT_ME false
#endif

#ifdef STOP
#define ERRAND_IS_OVER stopping
#else
#define ERRAND_IS_OVER false
#endif
#define MUST_STAND_BY (replaced == me)
#define HAS_WORK_IN(kind)                                                                                  \
  ((kind == RECALLED && replaced == me && accepted > finished && !caller_at_work && !CAN_DO_WITHOUT_ME) || \
   (kind == FOREGROUND && epoch != served && !MUST_STAND_BY) || (kind == IN_TASK && (state == IN_TASK || queued_tasks > 0)))

#include "states.pml"

/* IdleWorkers::wait, in the state IDLE or STANDING_BY. A worker that is looking can also find work while it spins. */
inline wait_for_another_state() {
#if defined(TASKS) || defined(ASIDE)
  LOOKING(true);
  next_state(state);
#else
  next = state;
#endif
  if
  :: next == state ->
    atomic { asleep[me] = true; notified[me] = false; next = 0 }
#ifdef BREAK_NO_LAST_CHECK
    notified[me];
#endif
    do
    :: !asleep[me] -> break
    :: asleep[me] ->
      next_state(state);
      if :: next != state -> break :: else -> next = 0 fi;
end_asleep:
      atomic { notified[me] -> notified[me] = false }
    od;
    atomic { mine = !asleep[me]; asleep[me] = false; notified[me] = true }
  :: else
  fi;
  atomic { LOOKING(false); next = 0; state = IDLE }
#ifndef BREAK_NO_RELAY
  if :: mine -> mine = false; relay(me) :: else fi
#endif
}

#define LOCALS byte i, block, sleepers, resting, turn; bool woke, mine, needed, owes_own_block

proctype Worker(byte me) {
  LOCALS;
  byte state = IDLE, next, steps, served, now;
  do
  :: next_state(state);
    state = next; next = 0;
    if
    :: atomic { state == RECALLED -> if :: replaced == me -> replaced = NOBODY :: else fi }
    :: atomic { state == FOREGROUND -> now = epoch }
      if :: replaced != me -> run_tile(me); atomic { served = now; now = 0 } :: else -> now = 0 fi
#if defined(TASKS) || defined(ASIDE)
    :: state == IN_TASK -> run_tasks(); atomic { state = (mine -> IN_TASK : IDLE); mine = false }
#endif
    :: state == IDLE || state == STANDING_BY ->
#ifdef ASIDE
      if :: state == STANDING_BY -> pass_on_need(me) :: else fi;
#endif
      wait_for_another_state()
    :: state == DONE -> break
    fi
  od
}

proctype WaitingCaller() {
  LOCALS;
  byte seen;
  caller_at_work = true;
  replaced = 0;
  submit(0);
  do
  :: finished >= turn -> break
  :: else ->
    seen = epoch;
    if :: finished < turn -> run_tile(0) :: else fi;
    finished >= turn || epoch != seen
  od;
  caller_at_work = false;
#ifndef BREAK_NO_RECALL
  recall_if_needed()
#endif
}

init {
  LOCALS;
  atomic { for (i : 0 .. WORKERS - 1) { run Worker(i) }; i = 0 }
#if defined(TASKS)
  queued_tasks++;
  wake_one(0);
  queued_tasks++;
  wake_one(0);
  begun_tasks == 2;
#elif defined(ASIDE)
  replaced = 0;
  queued_tasks++;
  wake_one(0);
  submit(0);
  recall_if_needed();
  finished == 1;
#elif defined(TILES)
  submit(WORKERS - 1);
  finished == 1;
#else
  run WaitingCaller();
  submit(0);
  recall_if_needed();
  finished == 2;
#endif
#ifdef STOP
  stopping = true;
  wake_all(0, NOBODY);
  _nr_pr == 1
#endif
}
