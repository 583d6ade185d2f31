// What the other threads of this process are doing.
#pragma once

namespace hostmoe::bench {

// The CPU time of all threads but the caller, living or not. It lags by a timer tick for those that are running.
double cpu_seconds_of_others();

// Returns once no other thread is runnable, or after a second.
void let_others_fall_asleep();

}  // namespace hostmoe::bench
