// A task runs the recurrence again, and keeps the state at the start of each *span* of chunks.
// Then, from the last span to the first, it finds the state of each chunk and goes back through
// them.
#include "backend/cpu/linear/gradient.h"
#include "backend/cpu/linear/terms.h"
#include "core/pages.h"

namespace attention_grid::cpu::AG_TARGET::linear {
namespace {

/// The states of a span take about this much, unless fewer spans would save more.
constexpr int64_t kSpanBytes = 4 << 20;

/// Tasks share out a group's heads while there are fewer than this many, and a head's columns while
/// there are fewer than that. Their sums have another order then, so the shape alone decides.
constexpr int kTasksByHeads = 16;
constexpr int kTasksByColumns = 8;
constexpr int kSliceColumns = 64;

/// The fewest chunks in a segment of the longest sequence.
constexpr int kSegmentChunks = 4;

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

/// With twice as many workers as tasks, each sequence is cut into *segments* of whole chunks. Two
/// light passes first find the state and its gradient at the cuts. They do the arithmetic that a
/// single task would, so no result depends on the number of segments.
class Segments {
 public:
  Segments(const LinearProblem& p, int32_t count, Call& call)
      : count(count), size_(p.sequences.count() * p.heads * p.head_dim * p.value_dim) {
    if (count == 1) return;
    first_ = row_major(call.allocate<Real>(2 * size_ * (count - 1)), kRealDType,
                       {p.sequences.count(), p.heads, p.head_dim, p.value_dim});
  }

  int32_t first_chunk(int32_t segment, int64_t chunks) const {
    return static_cast<int32_t>(chunks * segment / count);
  }

  /// Before a segment other than the first.
  Strided states(int32_t segment) const { return tensor(2 * segment - 2); }
  Strided d_states(int32_t segment) const { return tensor(2 * segment - 1); }

  int32_t count;

 private:
  Strided tensor(int64_t index) const {
    Strided own = first_;
    own.data = static_cast<Real*>(first_.data) + index * size_;
    return own;
  }

  int64_t size_;
  Strided first_;
};

class alignas(kCacheLine) Worker {
 public:
  /// `gradients` has the tensors of the Terms.
  Worker(Arena& arena, const LinearProblem& p, const LinearTensors& gradients,
         const Division& division, const Segments& segments)
      : chunk_(arena, p, division.columns),
        gradient_(arena, chunk_, division.columns),
        g_(gradients),
        division_(division),
        segments_(segments),
        span_(lesser(division.span, ceil_div(division.chunks, segments.count))),
        span_states_(
            arena.tile(ceil_div(division.chunks, span_ * segments.count) * int64_t{p.head_dim},
                       division.columns)),
        states_(arena.tile(span_ * int64_t{p.head_dim}, division.columns)),
        values_(arena.tile(span_ * int64_t{kChunk}, division.columns)),
        starts_(arena.take<int32_t>(division.chunks + 1)) {}

  void find_states(const Part& part) {
    const int32_t chunks = start(part);
    const Tile state = span_states_;
    chunk_.load_state(chunk_.p.state, state);
    for (int32_t s = 1, i = 0; s < segments_.count; ++s) {
      for (; i < segments_.first_chunk(s, chunks); ++i) {
        chunk_.advance(state, replay(i, state, values_), state);
      }
      chunk_.store_state(state, segments_.states(s));
    }
  }

  void find_state_gradients(const Part& part) {
    const int32_t chunks = start(part);
    chunk_.load_state(g_.next_state, gradient_.d_state);
    for (int32_t s = segments_.count - 1, i = chunks; s > 0; --s) {
      while (i > segments_.first_chunk(s, chunks)) {
        revisit(--i);
        gradient_.pass_over(g_);
      }
      chunk_.store_state(gradient_.d_state, segments_.d_states(s));
    }
  }

  void run(const Part& part, int32_t segment) {
    const int32_t chunks = start(part);
    const int32_t begin = segments_.first_chunk(segment, chunks);
    const int32_t end = segments_.first_chunk(segment + 1, chunks);
    const int32_t span = span_;
    const int32_t spans = ceil_div(end - begin, span);
    chunk_.load_state(begin == 0 ? chunk_.p.state : segments_.states(segment), span_states_);
    for (int32_t i = 0; i < (spans - 1) * span; ++i) {
      const Tile to = state(span_states_, i / span + 1);
      const Tile from = i % span == 0 ? state(span_states_, i / span) : to;
      chunk_.advance(from, replay(begin + i, from, values_), to);
    }
    chunk_.load_state(end == chunks ? g_.next_state : segments_.d_states(segment + 1),
                      gradient_.d_state);
    for (int32_t s = spans - 1; s >= 0; --s) {
      const int32_t first = begin + s * span;
      const int32_t count = lesser(span, end - first);
      const auto before = [&](int32_t i) {
        return i == 0 ? state(span_states_, s) : state(states_, i);
      };
      for (int32_t i = 0; i < count; ++i) {
        const Tile written = replay(first + i, before(i), values_.from(i * kChunk));
        if (i + 1 < count) chunk_.advance(before(i), written, before(i + 1));
      }
      for (int32_t i = count - 1; i >= 0; --i) {
        go_back(first + i, before(i), values_.from(i * kChunk));
      }
    }
    if (segment == 0) chunk_.store_state(gradient_.d_state, g_.state);
  }

 private:
  /// Fills `starts_`, and returns the number of chunks.
  int32_t start(const Part& part) {
    chunk_.part = part;
    int32_t chunks = 0;
    starts_[0] = part.sequence.begin;
    for (int32_t next = chunk_.take(starts_[0]); chunk_.count > 0; next = chunk_.take(next)) {
      starts_[++chunks] = next;
    }
    return chunks;
  }

  Tile state(Tile states, int64_t index) const { return states.from(index * chunk_.p.head_dim); }

  /// Returns what the chunk writes to the state.
  Tile replay(int32_t index, Tile state, Tile values) {
    const Place next = {chunk_.part.head, chunk_.take(starts_[index])};
    chunk_.expect(next, false);
    chunk_.expect_values(chunk_.p.v, next);
    chunk_.read_tokens(false);
    load_rows(chunk_.value_rows(chunk_.p.v), values);
    chunk_.weigh(false);
    return chunk_.solve_keys(state, values);
  }

  /// Takes and weighs a chunk on the way back, and returns the place of the one before it.
  Place revisit(int32_t index) {
    chunk_.take(starts_[index]);
    const Place earlier = {chunk_.part.head, starts_[greater(index - 1, 0)]};
    chunk_.expect(earlier, true);
    chunk_.expect_values(g_.out, earlier);
    chunk_.read_tokens(true, true);
    chunk_.weigh(true);
    return earlier;
  }

  void go_back(int32_t index, Tile state, Tile values) {
    const LinearProblem& p = chunk_.p;
    const Part& part = chunk_.part;
    const int32_t slice = part.first_column / division_.columns;
    const int64_t key_term = int64_t{part.head / division_.heads} * division_.slices + slice;
    const int64_t gate_term = int64_t{part.head} * division_.slices + slice;
    chunk_.expect_values(g_.v, revisit(index));
    const int64_t b = part.sequence.b;
    chunk_.ahead.push(g_.q, b, key_term, nullptr, starts_[index], chunk_.count, p.head_dim);
    chunk_.ahead.push(g_.k, b, key_term, nullptr, starts_[index], chunk_.count, p.head_dim);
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
  const Segments& segments_;
  int32_t span_;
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

  const int64_t heads = p.sequences.count() * p.heads;
  const int64_t tasks = heads / division.heads * division.slices;
  const auto rows = static_cast<double>(p.tokens(p.heads, 1).row_count());
  const int workers = call.workers_for(tasks * greater(division.chunks / kSegmentChunks, 1),
                                       10 * rows * p.head_dim * p.value_dim);
  const Segments segments(p, static_cast<int32_t>(greater<int64_t>(workers / tasks, 1)), call);
  const Strided outputs[] = {g.q, g.k, g.v, g.decay};
  touch_pages(outputs, 4, p.tokens(p.heads, 1), workers, call);
  Worker* own = make_workers<Worker>(call, workers, p, g, division, segments);
  if (segments.count > 1) {
    const int columns = lesser(slice_columns(p, ceil_div(workers, 2)), division.columns);
    const int slices = ceil_div(p.value_dim, columns);
    call.for_each(workers, 2 * heads * slices, [&](int worker, int64_t task) {
      [[maybe_unused]] const FlushToZero flush;
      const Part part = part_of(p, task / 2 / slices, task / 2 % slices, columns);
      task % 2 == 0 ? own[worker].find_states(part) : own[worker].find_state_gradients(part);
    });
  }
  call.for_each(workers, tasks * segments.count, [&](int worker, int64_t task) {
    [[maybe_unused]] const FlushToZero flush;
    const int64_t first = task % tasks / division.slices * division.heads;
    for (int64_t head = first; head < first + division.heads; ++head) {
      own[worker].run(part_of(p, head, task % division.slices, division.columns),
                      static_cast<int32_t>(task / tasks));
    }
  });
  for (const Terms& each : terms) each.finish(p, call);
}

}  // namespace attention_grid::cpu::AG_TARGET::linear
