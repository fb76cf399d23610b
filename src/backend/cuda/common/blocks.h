// Launches a kernel that is written as a class, of which each thread block runs one object.
#pragma once

#include "backend/cuda/runtime.h"

namespace attention_grid::cuda {

template <class Block, int kThreads, int kResident, class Job>
__global__ void __launch_bounds__(kThreads, kResident) run_block(const __grid_constant__ Job job) {
  Block(job).run();
}

/// Queues the blocks of the job's schedule, each with a `Block::Shared` in shared memory.
/// `kResident` of them are to fit in the registers of a multiprocessor.
template <class Block, int kThreads, int kResident, class Job>
void launch_blocks(const Job& job, const Call& call) {
  launch(run_block<Block, kThreads, kResident, Job>,
         {job.schedule.blocks(), kThreads, sizeof(typename Block::Shared)}, call, job);
}

}  // namespace attention_grid::cuda
