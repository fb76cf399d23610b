// The host version of src/backend/cuda/ptx/copy.h. A copy fills its target with NaN when it starts
// and delivers when it is waited for, so that reading too early or too late gives a wrong result.
#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "backend/cuda/ptx/thread.h"

namespace attention_grid::cuda::ptx {

struct PendingCopy {
  uint32_t to;
  std::array<std::byte, 16> bytes;
  bool by_tma = false;
};

inline std::array<std::vector<PendingCopy>, 1024> pending_copies;

inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(static_cast<const std::byte*>(pointer) - host::running.shared);
}

inline int32_t load_constant(const int32_t* from) { return *from; }

/// Reads the address, so that AddressSanitizer checks it.
inline void prefetch(const void* line) {
  static_cast<void>(*static_cast<const volatile char*>(line));
}

inline void copy_async(uint32_t to, const void* from, bool exists = true) {
  PendingCopy copy{to, {}};
  if (to % 16 != 0 || (exists && reinterpret_cast<uintptr_t>(from) % 16 != 0)) {
    host::fault("a copy is not aligned to 16 bytes");
  }
  if (exists) std::memcpy(copy.bytes.data(), from, 16);
  std::memset(host::running.shared + to, 0xFF, 16);
  pending_copies[threadIdx.x].push_back(copy);
}

inline void wait_for_copies() {
  for (const PendingCopy& copy : pending_copies[threadIdx.x]) {
    std::memcpy(host::running.shared + copy.to, copy.bytes.data(), 16);
    proxies::generic_access(copy.to, Use::write);
  }
  pending_copies[threadIdx.x].clear();
}

inline uint32_t load_word(uint32_t address) {
  return *reinterpret_cast<const uint32_t*>(host::running.shared + address);
}

template <bool kTransposed>
struct MatrixLoad {
  uint32_t* to;
  uint32_t row;

  template <class Lanes>
  static void run(const Lanes& lanes) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      uint16_t elements[8][8];
      uint32_t banks = 0;
      for (int r = 0; r < 8; ++r) {
        const uint32_t address = lanes(8 * matrix + r).row;
        banks |= address % 16 == 0 ? 1U << address / 16 % 8 : 0;
        std::memcpy(elements[r], host::running.shared + address, 16);
        proxies::generic_access(address, Use::read);
      }
      if (banks != 0xFF) host::fault("the rows of a matrix are misaligned or share banks");
      for (int lane = 0; lane < 32; ++lane) {
        const int g = lane / 4;
        const int c = lane % 4 * 2;
        const uint32_t low = kTransposed ? elements[c][g] : elements[g][c];
        const uint32_t high = kTransposed ? elements[c + 1][g] : elements[g][c + 1];
        lanes(lane).to[matrix] = high << 16 | low;
      }
    }
  }
};

template <bool kTransposed>
void load_matrices(uint32_t (&to)[4], uint32_t row) {
  MatrixLoad<kTransposed> load{to, row};
  host::meet_warp(load);
}

}  // namespace attention_grid::cuda::ptx
