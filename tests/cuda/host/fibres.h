// Runs a CUDA block on one host thread, with a fibre for each of its threads.
//
// A warp runs until it reaches a block-wide barrier, and only then does the next one start, in an
// order that changes from block to block. A missing barrier therefore shows as a wrong result.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <span>

namespace attention_grid::cuda::host {

struct Index {
  unsigned x = 0;
};

struct Running {
  Index thread;
  Index block;
  std::byte* shared = nullptr;
};

inline Running running;

/// Calls `body` once for each thread of the block.
void run_block(unsigned index, int threads, std::span<std::byte> shared,
               const std::function<void()>& body);

void meet_block();

using WarpOperation = void (*)(const std::array<void*, 32>& operands);

/// Waits until all lanes of the warp have come with the same operation, and runs it once.
void meet_warp(void* operand, WarpOperation operation);

/// `Operand::run(lanes)` is the warp-wide operation; `lanes(n)` is the operand of lane n.
template <class Operand>
void meet_warp(Operand& operand) {
  meet_warp(&operand, [](const std::array<void*, 32>& operands) {
    Operand::run([&](int lane) -> Operand& { return *static_cast<Operand*>(operands[lane]); });
  });
}

/// Lets the other warps run, in a random order, until `ready()`. A warp-wide call.
void wait_as_warp(const std::function<bool()>& ready);

/// Ends the program, as a fault ends a kernel.
[[noreturn]] void fault(const char* what);

}  // namespace attention_grid::cuda::host
