/* TileShares and JobQueue::work: dealing by one word, claiming tiles, and counting them up the tree.
 *
 * Workers 0 and 1 are one team and worker 2 is another. Each phase has one to three runs of two tiles. Every tile must
 * run once and within its phase, and the next phase must begin only after them all. ABSENT names a worker that never
 * comes, as if it were inside a long task. Each BREAK_ macro removes one precaution. */

#define WORKERS 3
#define LENGTH 2
#define ROOT 2
#ifndef ABSENT
#define ABSENT WORKERS
#endif

#define FIRST_RUN(worker) ((runs * (worker) + WORKERS - 1) / WORKERS)
#define FIRST_WORKER(branch) ((branch) == 1 -> 2 : 0)
#define END_WORKER(branch) ((branch) == 0 -> 2 : 3)
#define RUNS_IN(branch) (FIRST_RUN(END_WORKER(branch)) - FIRST_RUN(FIRST_WORKER(branch)))

/* A run's word is its epoch, then the tiles taken from its front and from its back. */
#define EPOCH_OF(word) ((word) / 16)
#define FRONT_OF(word) ((word) / 4 % 4)
#define BACK_OF(word) ((word) % 4)

byte dealt_epoch, dealt_runs, words[3], finished[3], ran;
bool job_done;

inline deal() {
  if
  :: dealt_epoch == PHASES -> job_done = true
  :: else -> atomic { ran = 0; dealt_epoch++; if :: dealt_runs = 1 :: dealt_runs = 2 :: dealt_runs = 3 fi }
  fi
}

/* Leaves the tile in `tile`, or 0 if there is none. Tiles count from 1. */
inline claim() {
  atomic { tile = 0; step = 0; own = team == me / 2 && FIRST_RUN(me + 1) > FIRST_RUN(me) }
  do
  :: step >= RUNS_IN(team) || tile != 0 -> break
  :: else ->
    place = ((own -> FIRST_RUN(me) - FIRST_RUN(FIRST_WORKER(team)) : me) + step) % RUNS_IN(team);
#ifdef BREAK_CHECK_BEFORE_LOAD
    if :: dealt_epoch != epoch -> break :: else fi;
    seen = words[2 * team + place];
#else
    seen = words[2 * team + place];
    if :: dealt_epoch != epoch -> break :: else fi;
#endif
    d_step {
      taken = (EPOCH_OF(seen) == epoch -> seen : 16 * epoch);
      if
      :: FRONT_OF(taken) + BACK_OF(taken) == LENGTH -> step++
      :: else ->
        if
        :: words[2 * team + place] == seen ->
          tile = 1 + (FIRST_RUN(FIRST_WORKER(team)) + place) * LENGTH +
                 (own && step == 0 -> FRONT_OF(taken) : LENGTH - 1 - BACK_OF(taken));
          words[2 * team + place] = taken + (own && step == 0 -> 4 : 1)
        :: else
        fi
      fi;
      taken = 0; seen = 0; place = 0
    }
  od;
  atomic { step = 0; own = false; seen = 0; place = 0 }
}

/* Leaves `count` above zero if this thread has completed the branch. */
inline report(branch) {
  if
  :: count > 0 && count != RUNS_IN(branch) * LENGTH ->
    atomic { finished[branch] = finished[branch] + count; count = (finished[branch] == RUNS_IN(branch) * LENGTH -> finished[branch] : 0) }
#ifndef BREAK_NO_CLEARING
    if :: count > 0 -> finished[branch] = 0 :: else fi
#endif
  :: else
  fi
}

proctype Worker(byte me) {
  byte epoch, runs, team, step, place, seen, taken, tile, count;
  bool own;
  do
  :: job_done -> break
  :: atomic { dealt_epoch != epoch -> epoch = dealt_epoch; runs = dealt_runs; team = me / 2 }
    do
    :: claim();
      if
      :: tile != 0 ->
        atomic { assert(epoch == dealt_epoch && (ran >> tile & 1) == 0); ran = ran | 1 << tile; count++; tile = 0 }
      :: else ->
        report(team);
        report(ROOT);
        if
        :: count > 0 -> atomic { assert(ran == (2 << runs * LENGTH) - 2); count = 0 } deal(); break
#ifndef BREAK_NO_SEARCH
        :: count == 0 && team == me / 2 -> team = 1 - team
#endif
        :: else -> break
        fi
      fi
    od;
    atomic { runs = 0; team = 0 }
  od
}

init {
  byte worker;
  atomic { for (worker : 0 .. WORKERS - 1) { if :: worker != ABSENT -> run Worker(worker) :: else fi } }
  deal()
}
