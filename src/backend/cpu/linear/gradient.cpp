#include "backend/cpu/linear/gradient.h"

namespace attention_grid::cpu::AG_TARGET::linear {

ChunkGradient::ChunkGradient(Arena& arena, Chunk& chunk, int columns)
    : d_state(arena.tile(chunk.p.head_dim, columns)),
      d_inputs(arena.tile(2 * kChunk, chunk.p.head_dim)),
      d_decay(arena.tile(kChunk, chunk.p.head_dim)),
      chunk_(chunk),
      d_reads_(arena.tile(2 * kChunk, columns)),
      d_reads_t_(arena.rows(round_up(columns, kLanes), 2 * kChunk)),
      written_t_(arena.rows(round_up(columns, kLanes), kChunk)),
      d_pairs_(arena.rows(2 * kChunk, kChunk)),
      product_(arena.rows(round_up(chunk.p.head_dim, kLanes), 2 * kChunk)),
      d_last_keys_(arena.tile(kChunk, chunk.p.head_dim)),
      d_last_factors_(arena.rows(1, chunk.p.head_dim).data) {}

void ChunkGradient::run(Tile state, Tile values, const LinearTensors& gradients) {
  const LinearProblem& p = chunk_.p;
  const int n = chunk_.count;
  find_reads(values, gradients.out);
  store_rows(chunk_.outputs, chunk_.value_rows(gradients.v));
  through_state(state, p.beta ? chunk_.updates : values);
  p.beta ? through_decay<true>() : through_decay<false>();
  if (p.normalizes) through_norms();
  if (!p.per_channel) {
    Real sums[kChunk];
    sum_rows(n, p.head_dim, sums, [x = d_decay](int t, int c) { return load(x[t] + c); });
    for (int t = 0; t < n; ++t) d_decay[t][0] = sums[t];
  }
}

void ChunkGradient::pass_over(const LinearTensors& gradients) {
  find_reads(kZeros, gradients.out);
  for (int d = 0; d < chunk_.p.head_dim; ++d) {
    const Vec factor = splat(chunk_.last_factors[d]);
    Real* const row = d_state[d];
    for (int c = 0, end = chunk_.part.columns; c < end; c += kLanes) {
      store(row + c, load(row + c) * factor);
    }
  }
  add_reads();
}

/// Fills `d_reads_`. The chunk's outputs are not needed, and make room for the gradient of u and
/// then of v.
void ChunkGradient::find_reads(Tile values, const Strided& d_out) {
  const LinearProblem& p = chunk_.p;
  if (!p.per_channel) chunk_.weigh_inputs(true);
  load_rows(chunk_.value_rows(d_out), d_reads_);
  multiply(by_columns(chunk_.last_keys), d_state, chunk_.outputs,
           {chunk_.count, chunk_.part.columns, p.head_dim, &chunk_.ahead});
  p.beta ? substitute_back<true>(values) : substitute_back<false>(values);
}

void ChunkGradient::add_reads() {
  const int reads = chunk_.p.beta ? 2 * chunk_.count : chunk_.count;
  multiply_add(by_columns(chunk_.weighted), d_reads_, d_state,
               {chunk_.p.head_dim, chunk_.part.columns, reads, &chunk_.ahead});
}

template <bool kDelta>
void ChunkGradient::substitute_back(Tile values) {
  const int n = chunk_.count;
  const Tile pairs = chunk_.pairs;
  const Tile key_pairs = chunk_.key_pairs();
  const auto scale = static_cast<Real>(chunk_.p.scale);
  Vec beta_terms[kChunk] = {};
  for_each_strip<4>(chunk_.part.columns, [&]<int Vectors>(int column) {
    const Tile d_out = d_reads_.from(0, column);
    const Tile d_recalled = d_reads_.from(n, column);
    const Tile d_values = chunk_.outputs.from(0, column);
    for (int j = n - 1; j >= 0; --j) {
      Vec by_queries[Vectors];
      Vec by_keys[Vectors];
      AG_EACH(i, Vectors) {
        const Vec own = load(d_out[j] + i * kLanes) * scale;
        store(d_out[j] + i * kLanes, own);
        by_queries[i] = own * pairs[j][j];
        by_keys[i] = load(d_values[j] + i * kLanes);
      }
      for (int t = n - 1; t > j; --t) {
        AG_EACH(i, Vectors) {
          const int c = i * kLanes;
          by_queries[i] = fma(splat(pairs[t][j]), load(d_out[t] + c), by_queries[i]);
          if (kDelta) by_keys[i] = fma(splat(key_pairs[t][j]), load(d_recalled[t] + c), by_keys[i]);
        }
      }
      AG_EACH(i, Vectors) {
        const int c = i * kLanes;
        Vec sum = by_queries[i] + by_keys[i];
        if (kDelta) {
          const Vec error = load(values[j] + column + c);
          store(chunk_.updates[j] + column + c, error * chunk_.betas[j]);
          beta_terms[j] = fma(sum, error, beta_terms[j]);
          sum *= chunk_.betas[j];
          store(d_recalled[j] + c, -sum);
        }
        store(d_values[j] + c, sum);
      }
    }
  });
  for (int j = 0; j < n && kDelta; j += kLanes) store(d_betas + j, sum_each(beta_terms + j));
}

/// The products whose depth is the value columns have the tokens in their lanes, so that no state
/// needs to be transposed.
void ChunkGradient::through_state(Tile state, Tile written) {
  const int n = chunk_.count;
  const int reads = chunk_.p.beta ? 2 * n : n;
  const int width = chunk_.p.head_dim;
  const int columns = chunk_.part.columns;
  PrefetchQueue* ahead = &chunk_.ahead;
  transpose(d_reads_, d_reads_t_, reads, columns);
  transpose(written, written_t_, n, columns);
  multiply(by_rows(d_reads_), written_t_, d_pairs_, {reads, n, columns});
  multiply(by_rows(state), d_reads_t_, product_, {width, reads, columns, ahead});
  transpose(product_, d_inputs, width, reads);
  multiply(by_rows(d_state), written_t_, product_, {width, n, columns, ahead});
  transpose(product_, d_last_keys_, width, n);
  sum_rows(width, columns, d_last_factors_,
           [state, to = d_state, factors = chunk_.last_factors](int d, int c) {
             const Vec after = load(to[d] + c);
             store(to[d] + c, after * factors[d]);
             return after * load(state[d] + c);
           });
  add_reads();
}

/// For a vector of channels at a time. `d_inputs` comes as the gradient of `weighted`.
template <bool kDelta>
void ChunkGradient::through_decay() {
  const int n = chunk_.count;
  const Tile d_pairs = d_pairs_;
  const Tile d_key_pairs = d_pairs_.from(n);
  for (int c = 0; c < chunk_.p.head_dim; c += kLanes) {
    const Tile q = chunk_.inputs.from(0, c);
    const Tile k = chunk_.inputs.from(n, c);
    const Tile a = chunk_.factors_at(c);
    const Tile dq = d_inputs.from(0, c);
    const Tile dk = d_inputs.from(n, c);
    Vec w[kChunk];
    Vec triangle[kChunk * (kChunk + 1) / 2];
    Vec* keys = triangle;  // w(j, t) k[j] for j <= t, which follow those of t - 1.
    for (int t = 0; t < n; ++t) {
      const Vec factor = load(a[t]);
      w[t] = t == 0 ? factor : w[t - 1] * factor;
      keys += t;
      for (int j = 0; j < t; ++j) keys[j] = keys[j - t] * factor;
      keys[t] = load(k[t]);
    }
    Vec d_keys[kChunk];
    for (int j = 0; j < n; ++j) d_keys[j] = load(d_last_keys_[j] + c);
    Vec d_w = load(d_last_factors_ + c);
    for (int t = n - 1; t >= 0; keys -= t, --t) {
      const Vec query = load(q[t]);
      const Vec key = keys[t];
      const Vec factor = load(a[t]);
      const Vec own = splat(d_pairs[t][t]);
      Vec d_query = fma(load(dq[t]), w[t], own * key);
      Vec d_key = fma(own, query, d_keys[t]);
      d_w = fma(load(dq[t]), query, d_w);
      if (kDelta) {
        d_key = fma(load(dk[t]), w[t], d_key);
        d_w = fma(load(dk[t]), key, d_w);
      }
      Vec d_log = d_w * w[t];
      d_w *= factor;
      for (int j = 0; j < t; ++j) {
        const Vec earlier = keys[j];
        const Vec by_query = splat(d_pairs[t][j]);
        Vec d_earlier = fma(by_query, query, d_keys[j]);
        d_query = fma(by_query, earlier, d_query);
        if (kDelta) {
          const Vec by_key = splat(d_key_pairs[t][j]);
          d_earlier = fma(by_key, key, d_earlier);
          d_key = fma(by_key, earlier, d_key);
        }
        d_log = fma(d_earlier, earlier, d_log);
        d_keys[j] = d_earlier * factor;
      }
      store(dq[t], d_query);
      store(dk[t], d_key);
      store(d_decay[t] + c, d_log);
    }
  }
}

void ChunkGradient::through_norms() {
  const int rows = 2 * chunk_.count;
  const int width = chunk_.p.head_dim;
  const Tile x = chunk_.inputs;
  const Tile dx = d_inputs;
  Real along[2 * kChunk];
  sum_rows(rows, width, along, [x, dx](int t, int c) { return load(x[t] + c) * load(dx[t] + c); });
  for (int t = 0; t < rows; ++t) {
    const Real inverse = chunk_.inverse_norms[t];
    mix_rows(dx[t], -along[t] * inverse, x[t], inverse, dx[t], width);
  }
}

}  // namespace attention_grid::cpu::AG_TARGET::linear
