/* WorkerPool::run_background_phase: of the workers that share a CPU, one at a time runs background tiles.
 *
 * Sleeping is reduced to the promise that workers.pml checks: a worker tests its condition again after every wake-up
 * that follows its last test. All workers but one may vanish into a task that never ends, so tiles that are left to
 * nobody are an invalid end state. Each BREAK_ macro removes one precaution. */

#define WORKERS 3
#define PHASES 2
#define TILES 2

bool runs_background, notified[WORKERS], has_task;
byte epoch, served, tiles, phases_done, in_tile, in_tasks;

inline wake_all() {
  for (i : 0 .. WORKERS - 1) { notified[i] = true }
  i = 0
}

inline publish() {
  atomic { tiles = TILES; epoch++ }
  wake_all()
}

inline check_due() {
  due = epoch;
  if :: due != served -> is_due = !runs_background :: else -> is_due = false fi;
  due = 0
}

inline run_background_phase() {
  atomic { was_taken = runs_background; runs_background = true }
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
    runs_background = false
#else
    runs_background = false;
    check_due();
    if :: is_due -> wake_all() :: else fi
#endif
  fi
}

proctype Worker(byte me) {
  byte i, due;
  bool is_due, was_taken;
  do
  :: notified[me] = false;
    check_due();
    if
    :: is_due ->
      run_background_phase();
      if
      :: atomic { has_task && in_tasks < WORKERS - 1 -> in_tasks++ }
        break
      :: skip
      fi
    :: else ->
end_asleep:
      notified[me]
    fi
  od
}

init {
  byte i;
  atomic { for (i : 0 .. WORKERS - 1) { run Worker(i) }; i = 0 }
  publish();
  has_task = true;
  phases_done == PHASES
}
