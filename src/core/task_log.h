// Times the tasks of ops, to tell how they would load more processors than the machine has.
#pragma once

#include <ctime>
#include <utility>
#include <vector>

namespace attention_grid {

/// While a thread has a log, its ops divide their work for `workers` workers, and the thread itself
/// runs all their tasks in order. Times are seconds of that thread's processor time.
struct TaskLog {
  static inline thread_local TaskLog* current = nullptr;

  static double now() {
    timespec time = {};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  }

  int workers = 1;
  double seconds = 0;  ///< Of all calls, with the work between their loops.
  /// For each parallel loop, its number of workers and the time of each task.
  std::vector<std::pair<int, std::vector<double>>> loops;
};

}  // namespace attention_grid
