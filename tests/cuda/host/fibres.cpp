#include "fibres.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <ucontext.h>

#include <csetjmp>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>

#include "proxies.h"

namespace attention_grid::cuda::host {
namespace {

constexpr int kMostThreads = 1024;
constexpr std::size_t kStackBytes = 256 << 10;

struct Fibre {
  std::jmp_buf resume_point{};
  std::unique_ptr<std::array<std::byte, kStackBytes>> memory;
};

struct Warp {
  uint32_t alive = 0;
  uint32_t ready = 0;
  uint32_t met = 0;
  WarpOperation operation = nullptr;
  std::array<void*, 32> operands{};
};

struct Block {
  std::array<Fibre, kMostThreads> fibres;
  Fibre launcher;
  Fibre* current = &launcher;
  std::array<Warp, kMostThreads / 32> warps;
  int warp_count = 0;
  int direction = 1;
  const std::function<void()>* body = nullptr;
};

Block block;

/// The C library's own. AddressSanitizer's version takes a jump for an unwinding of the stack, and
/// the fortified one refuses to change stacks.
void jump(std::jmp_buf& to) {
  static auto* const own_longjmp =
      reinterpret_cast<void (*)(std::jmp_buf, int)>(dlsym(dlopen(LIBC_SO, RTLD_NOW), "_longjmp"));
  own_longjmp(to, 1);
}

void serve();

// swapcontext() would make a system call on each switch, so contexts only start the fibres.
void start(Fibre& fibre) {
  fibre.memory = std::make_unique_for_overwrite<std::array<std::byte, kStackBytes>>();
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = fibre.memory.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  setcontext(&context);
  fault("a fibre did not start");
}

void switch_to(Fibre& next) {
  if (&next == block.current) return;
  if (_setjmp(block.current->resume_point) != 0) return;
  block.current = &next;
  &next == &block.launcher || next.memory ? jump(next.resume_point) : start(next);
}

/// Runs a ready thread, of warp `first` if it has one. Returns false when there is none.
bool run_ready(int first) {
  for (int turn = 0; turn < block.warp_count; ++turn) {
    const int warp =
        turn == 0 ? first : (first + block.warp_count + turn * block.direction) % block.warp_count;
    if (block.warps[warp].ready == 0) continue;
    running.thread.x = 32 * warp + __builtin_ctz(block.warps[warp].ready);
    switch_to(block.fibres[running.thread.x]);
    return true;
  }
  return false;
}

Warp& own_warp() { return block.warps[running.thread.x / 32]; }
uint32_t own_bit() { return 1U << running.thread.x % 32; }

void wait() {
  own_warp().ready &= ~own_bit();
  if (run_ready(static_cast<int>(running.thread.x / 32))) return;
  // Every living thread is at the block-wide barrier.
  for (int index = 0; index < block.warp_count; ++index) {
    Warp& warp = block.warps[index];
    if (warp.met != 0) fault("only some lanes reached a warp-wide instruction");
    warp.ready = warp.alive;
  }
  if (!run_ready(block.direction > 0 ? 0 : block.warp_count - 1)) switch_to(block.launcher);
}

void serve() {
  while (true) {
    (*block.body)();
    own_warp().alive &= ~own_bit();
    wait();
  }
}

}  // namespace

void run_block(unsigned index, int threads, std::span<std::byte> shared,
               const std::function<void()>& body) {
  if (threads % 32 != 0 || threads > kMostThreads) fault("a block has a wrong number of threads");
  running = {{}, {index}, shared.data()};
  proxies::begin_block(shared.size());
  block.body = &body;
  block.warp_count = threads / 32;
  block.direction = index % 2 == 0 ? 1 : -1;
  for (int warp = 0; warp < block.warp_count; ++warp) block.warps[warp] = {~0U, ~0U};
  run_ready(block.direction > 0 ? 0 : block.warp_count - 1);
}

void meet_block() {
  constexpr uint32_t kBarrier = ~0U;
  proxies::arrive(kBarrier);
  wait();
  proxies::end_phase(kBarrier);
  proxies::observe(kBarrier);
}

void meet_warp(void* operand, WarpOperation operation) {
  Warp& warp = own_warp();
  if (warp.met != 0 && warp.operation != operation) fault("lanes met at different instructions");
  warp.operation = operation;
  warp.operands[running.thread.x % 32] = operand;
  warp.met |= own_bit();
  if (warp.met != ~0U) return wait();
  operation(warp.operands);
  warp.met = 0;
  warp.ready = ~0U;
}

void wait_as_warp(const std::function<bool()>& ready) {
  constexpr int kPatience = 100000;
  static std::minstd_rand random;
  const WarpOperation nothing = [](const std::array<void*, 32>& /*operands*/) {};
  meet_warp(nullptr, nothing);
  for (int turn = 0; own_bit() == 1 && (turn == 0 || !ready()); ++turn) {
    if (turn == kPatience) fault("a warp waits for ever");
    run_ready(static_cast<int>(random() % block.warp_count));
  }
  meet_warp(nullptr, nothing);
}

void fault(const char* what) {
  std::fprintf(stderr, "Kernel fault in block %u, thread %u: %s\n", running.block.x,
               running.thread.x, what);
  std::abort();
}

}  // namespace attention_grid::cuda::host
