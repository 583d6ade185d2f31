/* Worker::State and Worker::next_state, for the models that include this file. Before it does, a model defines
 * ERRAND_IS_OVER, HAS_WORK_IN(state), MUST_STAND_BY, and MODELS(state), which says whether it has that working state.
 * None has WATCHING. */

#define RECALLED 0
#define FOREGROUND 1
#define BACKGROUND 2
#define WATCHING 3
#define IN_TASK 4
#define IDLE 5
#define STANDING_BY 6
#define DONE 7
#define WORKING_STATES 5

/* Moves `next` on to the next working state that the model has, and counts the steps. */
inline go_round() {
  do
  :: next = (next >= IN_TASK -> RECALLED : next + 1);
    steps++;
    if :: MODELS(next) -> break :: else fi
  od;
  skip
}

/* Leaves the state in `next`. Other threads can run between any two of its checks, as they can in the code. */
inline next_state(previous) {
  d_step { if :: ERRAND_IS_OVER -> next = DONE :: else -> next = previous; go_round() fi }
  do
  :: d_step {
      steps > 0;
      if
      :: steps > WORKING_STATES -> next = (MUST_STAND_BY -> STANDING_BY : IDLE); steps = 0
      :: steps <= WORKING_STATES && HAS_WORK_IN(next) -> steps = 0
      :: else -> go_round()
      fi
    }
  :: else -> break
  od
}
