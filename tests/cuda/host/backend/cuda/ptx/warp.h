// The host version of src/backend/cuda/ptx/warp.h.
#pragma once

#include <array>

#include "backend/cuda/ptx/thread.h"

namespace attention_grid::cuda::ptx {

inline int lane() { return static_cast<int>(threadIdx.x % 32); }

template <class T>
struct Broadcast {
  T own;
  std::array<T, 32> all{};

  template <class Lanes>
  static void run(const Lanes& lanes) {
    for (int lane = 0; lane < 32; ++lane) lanes(0).all[lane] = lanes(lane).own;
    for (int lane = 1; lane < 32; ++lane) lanes(lane).all = lanes(0).all;
  }
};

template <class T>
std::array<T, 32> values_of_all_lanes(T value) {
  Broadcast<T> broadcast{value};
  host::meet_warp(broadcast);
  return broadcast.all;
}

template <class T>
T exchange(T value, int distance) {
  return values_of_all_lanes(value)[lane() ^ distance];
}

inline uint32_t warp_or(uint32_t value) {
  for (const uint32_t other : values_of_all_lanes(value)) value |= other;
  return value;
}

inline uint32_t ballot(bool vote) { return warp_or(vote ? 1U << lane() : 0); }

inline uint32_t match(uint32_t value) {
  const auto all = values_of_all_lanes(value);
  uint32_t lanes = 0;
  for (int other = 0; other < 32; ++other) lanes |= all[other] == value ? 1U << other : 0;
  return lanes;
}

inline int32_t warp_min(int32_t value) {
  for (const int32_t other : values_of_all_lanes(value)) value = lesser(value, other);
  return value;
}

inline int32_t warp_max(int32_t value) {
  for (const int32_t other : values_of_all_lanes(value)) value = greater(value, other);
  return value;
}

inline void sync_warp() { values_of_all_lanes('\0'); }

}  // namespace attention_grid::cuda::ptx
