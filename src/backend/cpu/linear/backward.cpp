// A task runs the recurrence again, and keeps the state at the start of each *span* of chunks.
// Then, from the last span to the first, it finds the state of each chunk and goes back through
// them.
#include "backend/cpu/linear/gradient.h"
#include "core/scratch.h"
#include "problem/attention/problem.h"

namespace attention_grid::cpu::AG_TARGET::linear {
namespace {

/// The states of a span take about this much, unless fewer spans would save more.
constexpr int64_t kSpanBytes = 4 << 20;

/// Tasks share out a group's heads while there are fewer than this many, and a head's columns while
/// there are fewer than that. Their sums have another order then, so the shape alone decides.
constexpr int kTasksByHeads = 16;
constexpr int kTasksByColumns = 8;
constexpr int kSliceColumns = 64;

/// How the work is cut up.
struct Division {
  int32_t heads;  ///< Of a task, which are in one group.
  int columns;
  int slices;
  int32_t chunks;  ///< Of the longest sequence.
  int32_t span;

  explicit Division(const LinearProblem& p)
      : heads(p.group), chunks(greater(ceil_div(p.sequences.longest, kChunk), 1)) {
    const int64_t all_heads = p.sequences.count() * p.heads;
    while (heads > 1 && (p.group % heads != 0 || all_heads / heads < kTasksByHeads)) --heads;
    columns = all_heads < kTasksByColumns ? lesser(kSliceColumns, p.value_dim) : p.value_dim;
    slices = ceil_div(p.value_dim, columns);
    const int64_t bytes = (p.head_dim + kChunk) * tile_stride(columns) * int64_t{sizeof(Real)};
    span = static_cast<int32_t>(clamped<int64_t>(kSpanBytes / bytes, 1, chunks));
    while (int64_t{span} * span < chunks) ++span;
  }
};

/// A gradient of which several tasks each find a term. It is where they put them.
class Terms {
 public:
  /// Each head of `sum` has `count` terms. With `adds`, a task comes back to its term.
  Terms(const LinearProblem& p, const Strided& sum, int32_t heads, int width, int32_t count,
        bool adds, Call& call)
      : tensor(sum), sum_(sum), heads_(heads), width_(width), count_(count) {
    if (sum && (count > 1 || (adds && sum.dtype != kRealDType))) {
      tensor = allocate_tensor(kRealDType, p.tokens(int64_t{heads} * count, width), call);
    }
  }

  /// Adds them up in order, for the visible tokens.
  void finish(const LinearProblem& p, Call& call) const {
    if (tensor.data == sum_.data) return;
    const int64_t tasks = p.sequences.count() * heads_;
    const double cost =
        16.0 * static_cast<double>(p.tokens(heads_, 1).row_count()) * count_ * width_;
    const int32_t runs = greater(1, lesser(p.sequences.longest / kRun, kMostRuns));
    call.for_each(call.workers_for(tasks * runs, cost), tasks * runs, [&](int, int64_t task) {
      const Sequence s = p.sequences[task / runs / heads_];
      const int64_t head = task / runs % heads_;
      const int64_t length = s.end - s.begin;
      const int64_t run = task % runs;
      for (int64_t t = length * run / runs; t < length * (run + 1) / runs; ++t) {
        const auto token = static_cast<int32_t>(s.begin + t);
        if (p.sequences.is_visible(s.b, token)) add_up(s.b, head, token);
      }
    });
  }

  Strided tensor;

 private:
  static constexpr int32_t kRun = 128;
  static constexpr int32_t kMostRuns = 64;

  void add_up(int64_t b, int64_t head, int32_t token) const {
    Real total[kMaxHeadDim];
    const int width = width_;
    for (int32_t i = 0; i < count_; ++i) {
      const Real* term = tensor.at<Real>(b, head * count_ + i, token);
      int c = 0;
      for (; c + kLanes <= width; c += kLanes) {
        store(total + c, i == 0 ? load(term + c) : load(total + c) + load(term + c));
      }
      for (; c < width; ++c) total[c] = i == 0 ? term[c] : total[c] + term[c];
    }
    const int64_t offset = sum_.offset(b, head, token);
    store_rows({total, 0}, {sum_, &offset, 1, width});
  }

  Strided sum_;
  int32_t heads_;
  int width_;
  int32_t count_;
};

class alignas(kCacheLine) Worker {
 public:
  /// `gradients` has the tensors of the Terms.
  Worker(Arena& arena, const LinearProblem& p, const LinearTensors& gradients,
         const Division& division)
      : chunk_(arena, p, division.columns),
        gradient_(arena, chunk_, division.columns),
        g_(gradients),
        division_(division),
        span_states_(arena.tile(ceil_div(division.chunks, division.span) * int64_t{p.head_dim},
                                division.columns)),
        states_(arena.tile(division.span * int64_t{p.head_dim}, division.columns)),
        values_(arena.tile(division.span * int64_t{kChunk}, division.columns)),
        starts_(arena.take<int32_t>(division.chunks + 1)) {}

  void run(const Part& part) {
    const LinearProblem& p = chunk_.p;
    const int32_t span = division_.span;
    chunk_.part = part;
    int32_t chunks = 0;
    starts_[0] = part.sequence.begin;
    for (int32_t next = chunk_.take(starts_[0]); chunk_.count > 0; next = chunk_.take(next)) {
      starts_[++chunks] = next;
    }
    const int32_t spans = ceil_div(chunks, span);
    chunk_.load_state(p.state, span_states_);
    for (int32_t i = 0; i < (spans - 1) * span; ++i) {
      const Tile to = state(span_states_, i / span + 1);
      const Tile from = i % span == 0 ? state(span_states_, i / span) : to;
      chunk_.advance(from, replay(i, from, values_), to);
    }
    chunk_.load_state(g_.next_state, gradient_.d_state);
    for (int32_t s = spans - 1; s >= 0; --s) {
      const int32_t count = lesser(span, chunks - s * span);
      const auto before = [&](int32_t i) {
        return i == 0 ? state(span_states_, s) : state(states_, i);
      };
      for (int32_t i = 0; i < count; ++i) {
        const Tile written = replay(s * span + i, before(i), values_.from(i * kChunk));
        if (i + 1 < count) chunk_.advance(before(i), written, before(i + 1));
      }
      for (int32_t i = count - 1; i >= 0; --i) {
        go_back(s * span + i, before(i), values_.from(i * kChunk));
      }
    }
    chunk_.store_state(gradient_.d_state, g_.state);
  }

 private:
  Tile state(Tile states, int64_t index) const { return states.from(index * chunk_.p.head_dim); }

  /// Returns what the chunk writes to the state.
  Tile replay(int32_t index, Tile state, Tile values) {
    const Place next = {chunk_.part.head, chunk_.take(starts_[index])};
    chunk_.expect(next, false);
    chunk_.expect_values(chunk_.p.v, next);
    chunk_.read_tokens(false);
    load_rows(chunk_.value_rows(chunk_.p.v), values);
    chunk_.weigh(false);
    return chunk_.solve(state, values, false);
  }

  void go_back(int32_t index, Tile state, Tile values) {
    const LinearProblem& p = chunk_.p;
    const Part& part = chunk_.part;
    const int32_t slice = part.first_column / division_.columns;
    const int64_t key_term = int64_t{part.head / division_.heads} * division_.slices + slice;
    const int64_t gate_term = int64_t{part.head} * division_.slices + slice;
    chunk_.take(starts_[index]);
    const Place earlier = {part.head, starts_[greater(index - 1, 0)]};
    chunk_.expect(earlier, true);
    chunk_.expect_values(g_.out, earlier);
    chunk_.expect_values(g_.v, earlier);
    const int64_t b = part.sequence.b;
    chunk_.ahead.push(g_.q, b, key_term, nullptr, starts_[index], chunk_.count, p.head_dim);
    chunk_.ahead.push(g_.k, b, key_term, nullptr, starts_[index], chunk_.count, p.head_dim);
    chunk_.read_tokens(true);
    chunk_.weigh(true);
    gradient_.run(state, values, g_);

    const auto put = [&](Tile from, const Strided& to) {
      const Rows rows = chunk_.rows(to, key_term, p.head_dim);
      part.head % division_.heads == 0 ? store_rows(from, rows) : add_rows(from, rows);
    };
    put(gradient_.d_inputs, g_.q);
    put(gradient_.d_inputs.from(chunk_.count), g_.k);
    if (g_.decay) store_rows(gradient_.d_decay, chunk_.rows(g_.decay, gate_term, p.decay_width()));
    if (g_.beta) {
      const Rows rows = chunk_.rows(g_.beta, gate_term, 1);
      Real* data = static_cast<Real*>(g_.beta.data);
      for (int t = 0; t < rows.count; ++t) data[rows.offsets[t]] = gradient_.d_betas[t];
    }
  }

  Chunk chunk_;
  ChunkGradient gradient_;
  const LinearTensors& g_;
  const Division& division_;
  Tile span_states_;
  Tile states_;
  Tile values_;
  int32_t* starts_;  ///< Of the chunks.
};

}  // namespace

void backward(const LinearProblem& p, const LinearTensors& gradients, Call& call) {
  const Division division(p);
  const int32_t key_heads = p.heads / p.group;
  const int32_t key_terms = p.group / division.heads * division.slices;
  const bool adds = division.heads > 1;
  const Terms terms[] = {
      {p, gradients.q, key_heads, p.head_dim, key_terms, adds, call},
      {p, gradients.k, key_heads, p.head_dim, key_terms, adds, call},
      {p, gradients.decay, p.heads, p.decay_width(), division.slices, false, call},
      {p, gradients.beta, p.heads, 1, division.slices, false, call}};
  LinearTensors g = gradients;
  g.q = terms[0].tensor;
  g.k = terms[1].tensor;
  g.decay = terms[2].tensor;
  g.beta = terms[3].tensor;

  const int32_t per_sequence = p.heads / division.heads;
  const int64_t tasks = p.sequences.count() * per_sequence * division.slices;
  const auto rows = static_cast<double>(p.tokens(p.heads, 1).row_count());
  const int workers = call.workers_for(tasks, 10 * rows * p.head_dim * p.value_dim);
  Worker* own = make_workers<Worker>(call, workers, p, g, division);
  call.for_each(workers, tasks, [&](int worker, int64_t task) {
    [[maybe_unused]] const FlushToZero flush;
    const auto first = static_cast<int32_t>(task % division.slices * division.columns);
    const int64_t index = task / division.slices;
    const auto head = static_cast<int32_t>(index % per_sequence * division.heads);
    for (int32_t h = head; h < head + division.heads; ++h) {
      own[worker].run({p.sequences[index / per_sequence], h, first,
                       lesser(division.columns, p.value_dim - first)});
    }
  });
  for (const Terms& each : terms) each.finish(p, call);
}

}  // namespace attention_grid::cpu::AG_TARGET::linear
