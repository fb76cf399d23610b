// Reads and writes of tensors whose dtype is known only at run time, for the passes that memory
// bandwidth limits. A chunk is 8 neighbouring columns of a row.
#pragma once

#include "backend/cuda/ptx/numbers.h"
#include "core/aligned_rows.h"

namespace attention_grid::cuda {

inline constexpr int kChunk = 8;

/// What one instruction loads or stores.
struct alignas(16) Words {
  uint32_t word[4];
};

AG_DEVICE float widen(DType dtype, uint32_t bits) {
  const auto half = static_cast<uint16_t>(bits);
  return dtype == DType::bf16 ? ptx::widen<DType::bf16>(half) : ptx::widen<DType::f16>(half);
}

AG_DEVICE uint32_t narrow(DType dtype, float low, float high) {
  return dtype == DType::bf16 ? ptx::pack<DType::bf16>(low, high)
                              : ptx::pack<DType::f16>(low, high);
}

AG_DEVICE float load_element(const Strided& x, int64_t offset) {
  if (x.dtype == DType::f32) return static_cast<const float*>(x.data)[offset];
  return widen(x.dtype, static_cast<const uint16_t*>(x.data)[offset]);
}

AG_DEVICE void store_element(const Strided& x, int64_t offset, float value) {
  if (x.dtype == DType::f32) {
    static_cast<float*>(x.data)[offset] = value;
  } else {
    static_cast<uint16_t*>(x.data)[offset] = static_cast<uint16_t>(narrow(x.dtype, value, 0));
  }
}

/// The address of a chunk that 16-byte accesses can reach, or null.
AG_DEVICE Words* whole_chunk(const Strided& x, int64_t offset, int count) {
  const int64_t address = reinterpret_cast<int64_t>(x.data) + offset * size_of(x.dtype);
  if (count < kChunk || x.column != 1 || address % 16 != 0) return nullptr;
  return reinterpret_cast<Words*>(static_cast<char*>(x.data) + offset * size_of(x.dtype));
}

/// Reads the chunk at `offset`, of which the first `count` columns exist; the others become 0.
AG_DEVICE void load_chunk(const Strided& x, int64_t offset, int count, float (&values)[kChunk]) {
  const Words* chunk = whole_chunk(x, offset, count);
  if (chunk == nullptr) {
    // Unrolled, this rare path would hold an address in registers for each element.
    AG_UNROLL
    for (float& value : values) value = 0;
    AG_NO_UNROLL
    for (int i = lesser(count, kChunk) - 1; i >= 0; --i) {
      AG_UNROLL
      for (int j = kChunk - 1; j > 0; --j) values[j] = values[j - 1];
      values[0] = load_element(x, offset + i * x.column);
    }
  } else if (x.dtype == DType::f32) {
    const Words words[2] = {chunk[0], chunk[1]};
    AG_UNROLL
    for (int i = 0; i < kChunk; ++i) values[i] = __uint_as_float(words[i / 4].word[i % 4]);
  } else {
    const Words words = *chunk;
    AG_UNROLL
    for (int i = 0; i < kChunk; ++i) values[i] = widen(x.dtype, words.word[i / 2] >> i % 2 * 16);
  }
}

AG_DEVICE void store_chunk(const Strided& x, int64_t offset, int count,
                           const float (&values)[kChunk]) {
  Words* chunk = whole_chunk(x, offset, count);
  Words words[2];
  if (chunk == nullptr) {
    AG_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if (i < count) store_element(x, offset + i * x.column, values[i]);
    }
  } else if (x.dtype == DType::f32) {
    AG_UNROLL
    for (int i = 0; i < kChunk; ++i) words[i / 4].word[i % 4] = __float_as_uint(values[i]);
    chunk[0] = words[0];
    chunk[1] = words[1];
  } else {
    AG_UNROLL
    for (int i = 0; i < 4; ++i) {
      words[0].word[i] = narrow(x.dtype, values[2 * i], values[2 * i + 1]);
    }
    *chunk = words[0];
  }
}

/// The product of two rows of `width` columns, over every `step`th chunk from chunk `first` on.
AG_DEVICE float dot_of_chunks(const Strided& x, int64_t x_row, const Strided& y, int64_t y_row,
                              int32_t width, int32_t first, int32_t step) {
  float dot = 0;
  AG_NO_UNROLL
  for (int32_t column = first * kChunk; column < width; column += step * kChunk) {
    float xs[kChunk];
    float ys[kChunk];
    load_chunk(x, x_row + column * x.column, width - column, xs);
    load_chunk(y, y_row + column * y.column, width - column, ys);
    AG_UNROLL
    for (int i = 0; i < kChunk; ++i) dot = fmaf(xs[i], ys[i], dot);
  }
  return dot;
}

}  // namespace attention_grid::cuda
