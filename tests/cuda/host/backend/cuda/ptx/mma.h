// The host version of src/backend/cuda/ptx/mma.h, with the fragment layouts of the PTX manual.
#pragma once

#include "backend/cuda/ptx/numbers.h"

namespace attention_grid::cuda::ptx {

template <DType kType>
struct FragmentProduct {
  static constexpr int kPerWord = kType == DType::f32 ? 1 : 2;
  static constexpr int kDepth = 8 * kPerWord;

  float* c;
  const uint32_t* a;
  uint32_t b[2];

  static float element(uint32_t word, int index) {
    if constexpr (kType == DType::f32) {
      return __uint_as_float(word & 0xFFFFE000);
    } else {
      return widen<kType>(static_cast<uint16_t>(word >> 16 * index));
    }
  }

  template <class Lanes>
  static void run(const Lanes& lanes) {
    float left[16][kDepth];
    float right[kDepth][8];
    for (int lane = 0; lane < 32; ++lane) {
      const FragmentProduct& own = lanes(lane);
      for (int half = 0; half < 2; ++half) {
        for (int e = 0; e < kPerWord; ++e) {
          const int depth = half * kDepth / 2 + lane % 4 * kPerWord + e;
          left[lane / 4][depth] = element(own.a[2 * half], e);
          left[lane / 4 + 8][depth] = element(own.a[2 * half + 1], e);
          right[depth][lane / 4] = element(own.b[half], e);
        }
      }
    }
    for (int row = 0; row < 16; ++row) {
      float sums[8] = {};
      for (int depth = 0; depth < kDepth; ++depth) {
        for (int column = 0; column < 8; ++column)
          sums[column] += left[row][depth] * right[depth][column];
      }
      for (int column = 0; column < 8; ++column) {
        lanes(row % 8 * 4 + column / 2).c[row / 8 * 2 + column % 2] += sums[column];
      }
    }
  }
};

template <DType kType>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  FragmentProduct<kType> product{c, a, {b0, b1}};
  host::meet_warp(product);
}

}  // namespace attention_grid::cuda::ptx
