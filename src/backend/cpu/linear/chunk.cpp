// How a chunk gets its tokens.
#include "backend/cpu/linear/chunk.h"

#include "backend/cpu/simd/math.h"

namespace attention_grid::cpu::AG_TARGET::linear {
namespace {

/// exp(x) for x of either sign.
AG_INLINE Vec factor_of(Vec x) {
  const Vec overflows = splat(static_cast<Real>((kExponentBias + 1) * kLn2));
  return Exponential()(x > overflows ? overflows : x);
}

}  // namespace

Chunk::Chunk(Arena& arena, const LinearProblem& p, int columns)
    : p(p),
      inputs(arena.tile(2 * kChunk, p.head_dim)),
      factors(arena.tile(kChunk, p.decay_width())),
      weighted(arena.tile(2 * kChunk, p.head_dim)),
      pairs(arena.rows(2 * kChunk, kChunk)),
      last_keys(arena.rows(round_up(p.head_dim, kLanes), kChunk)),
      outputs(arena.tile(2 * kChunk, columns)),
      updates(arena.tile(kChunk, columns)),
      last_factors(arena.rows(1, p.head_dim).data),
      offsets_(arena.take<int64_t>(greater(kChunk, p.head_dim))) {}

int32_t Chunk::take(int32_t first) {
  int32_t token = first;
  for (count = 0; count < kChunk && token < part.sequence.end; ++token) {
    if (p.sequences.is_visible(part.sequence.b, token)) tokens_[count++] = token;
  }
  return token;
}

void Chunk::expect(Place place, bool with_queries) {
  const int64_t b = part.sequence.b;
  const int32_t tokens = lesser(kChunk, part.sequence.end - place.token);
  ahead.clear();
  if (with_queries)
    ahead.push(p.q, b, place.head / p.group, nullptr, place.token, tokens, p.head_dim);
  ahead.push(p.k, b, place.head / p.group, nullptr, place.token, tokens, p.head_dim);
  if (p.per_channel) ahead.push(p.decay, b, place.head, nullptr, place.token, tokens, p.head_dim);
  const auto fetch = [&](const Strided& gate) {
    for (int t = 0; t < tokens && gate; ++t) {
      prefetch(reinterpret_cast<intptr_t>(gate.at<Real>(b, place.head, place.token + t)));
    }
  };
  if (!p.per_channel) fetch(p.decay);
  fetch(p.beta);
}

void Chunk::expect_values(const Strided& tensor, Place place) {
  if (!tensor) return;
  Strided own = tensor;
  own.data = static_cast<char*>(own.data) + part.first_column * own.column * size_of(own.dtype);
  ahead.push(own, part.sequence.b, place.head, nullptr, place.token,
             lesser(kChunk, part.sequence.end - place.token), part.columns);
}

Rows Chunk::rows(const Strided& tensor, int64_t head, int width, int32_t first_column) {
  for (int t = 0; t < count; ++t) offsets_[t] = tensor.offset(part.sequence.b, head, tokens_[t]);
  return {tensor, offsets_, count, width, first_column};
}

Rows Chunk::value_rows(const Strided& tensor) {
  return rows(tensor, part.head, part.columns, part.first_column);
}

Tile Chunk::in_place(const Rows& rows, Tile spare) const {
  const Strided& x = rows.tensor;
  // Transposing reads a whole number of vectors in both directions.
  const bool is_tile = lies_like_a_tile(x, rows.width) && count == kChunk &&
                       tokens_[kChunk - 1] - tokens_[0] == kChunk - 1;
  return is_tile ? Tile{static_cast<Real*>(x.data) + rows.offsets[0] + rows.first_column, x.row}
                 : spare;
}

Tile Chunk::view(const Rows& rows, Tile spare) const {
  const Tile tile = in_place(rows, spare);
  if (tile.data == spare.data) load_rows(rows, spare);
  return tile;
}

Rows Chunk::state_rows(const Strided& states) {
  for (int d = 0; d < p.head_dim; ++d) {
    offsets_[d] = states.offset(part.sequence.index, part.head, d);
  }
  return {states, offsets_, p.head_dim, part.columns, part.first_column};
}

void Chunk::load_state(const Strided& states, Tile to) {
  if (!states) return copy_rows(kZeros, to, p.head_dim, part.columns);
  load_rows(state_rows(states), to);
}

void Chunk::store_state(Tile from, const Strided& states) {
  if (states) store_rows(from, state_rows(states));
}

void Chunk::read_tokens(bool with_queries, bool copies) {
  const auto read = [&](const Strided& tensor, int first) {
    const Rows own = rows(tensor, part.head / p.group, p.head_dim);
    if (!copies && !p.normalizes) return view(own, inputs.from(first));
    load_rows(own, inputs.from(first));
    if (p.normalizes) normalize(first, count);
    return inputs.from(first);
  };
  if (with_queries) queries = read(p.q, 0);
  keys = read(p.k, count);
  load_factors();
  for (int t = 0; t < count && p.beta; ++t) {
    betas[t] = *p.beta.at<Real>(part.sequence.b, part.head, tokens_[t]);
  }
}

void Chunk::load_factors() {
  const int width = p.head_dim;
  const Tile to = factors;
  if (p.per_channel) {
    const Tile from = view(rows(p.decay, part.head, width), to);
    for (int t = 0; t < count; ++t) {
      for (int c = 0; c < width; c += kLanes) store(to[t] + c, factor_of(load(from[t] + c)));
    }
    return;
  }
  Real each[kChunk] = {};
  for (int t = 0; t < count && p.decay; ++t) {
    each[t] = *p.decay.at<Real>(part.sequence.b, part.head, tokens_[t]);
  }
  for (int t = 0; t < count; t += kLanes) store(each + t, factor_of(load(each + t)));
  for (int t = 0; t < count; ++t) store(to[t], splat(each[t]));
}

void Chunk::normalize(int first, int rows) {
  const Tile x = inputs.from(first);
  const int width = p.head_dim;
  Real squares[kChunk];
  sum_rows(rows, width, squares, [x](int t, int c) {
    const Vec element = load(x[t] + c);
    return element * element;
  });
  for (int t = 0; t < rows; ++t) {
    const Real square = squares[t] + static_cast<Real>(kNormEpsilon);
    const Real inverse = 1 / (kSingle ? __builtin_sqrtf(square) : __builtin_sqrt(square));
    inverse_norms[first + t] = inverse;
    for (int c = 0; c < width; c += kLanes) store(x[t] + c, load(x[t] + c) * inverse);
  }
}

}  // namespace attention_grid::cpu::AG_TARGET::linear
