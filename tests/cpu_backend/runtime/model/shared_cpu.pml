/* SharedCpu, and the worker states BACKGROUND, IN_TASK and IDLE: of the workers that share a CPU, one at a time runs
 * background tiles.
 *
 * Sleeping is reduced to the promise that workers.pml checks: a worker tests its condition again after every wake-up
 * that follows its last test. All workers but one may vanish into a task that never ends, so tiles that are left to
 * nobody are an invalid end state. Each BREAK_ macro removes one precaution. */

#define WORKERS 3
#define PHASES 2
#define TILES 2

bool is_taken, notified[WORKERS], has_task;
byte epoch, served, tiles, phases_done, in_tile, in_tasks;

inline wake_all() {
  for (i : 0 .. WORKERS - 1) { notified[i] = true }
  i = 0
}

inline publish() {
  atomic { tiles = TILES; epoch++ }
  wake_all()
}

inline check_tiles_to_take() {
  due = epoch;
  if :: due != served -> is_due = !is_taken :: else -> is_due = false fi;
  due = 0
}

inline run_tiles() {
  atomic { was_taken = is_taken; is_taken = true }
  if
  :: was_taken -> was_taken = false
  :: else ->
    due = epoch;
    do
    :: tiles == 0 -> served = due; break
    :: else ->
      atomic { tiles--; in_tile++; assert(in_tile == 1) }
      in_tile--;
      if
      :: tiles == 0 ->
        phases_done++;
        if :: phases_done < PHASES -> publish() :: else fi;
        served = due;
        break
      :: tiles > 0 && has_task ->
#ifdef BREAK_SERVED_THOUGH_LEFT
        served = due;
#endif
        break
      :: else
      fi
    od;
#ifdef BREAK_WAKE_BEFORE_LEAVING
    wake_all();
    is_taken = false
#else
    is_taken = false;
    check_tiles_to_take();
    if :: is_due -> wake_all() :: else fi
#endif
  fi
}

/* A worker that enters IN_TASK never comes back, so the choice of that state is made where it is entered. */
proctype Worker(byte me) {
  byte i, due;
  bool is_due, was_taken;
  do
  :: notified[me] = false;
    check_tiles_to_take();
    if
    :: is_due ->
BACKGROUND:
      run_tiles();
      if
      :: atomic { has_task && in_tasks < WORKERS - 1 -> in_tasks++ }
        break
      :: skip
      fi
    :: else ->
end_IDLE:
      notified[me]
    fi
  od;
IN_TASK:
  skip
}

init {
  byte i;
  atomic { for (i : 0 .. WORKERS - 1) { run Worker(i) }; i = 0 }
  publish();
  has_task = true;
  phases_done == PHASES
}
