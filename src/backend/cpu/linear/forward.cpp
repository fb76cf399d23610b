// A task takes a few heads, or some value columns of one, through a sequence.
#include "backend/cpu/linear/chunk.h"
#include "core/pages.h"

namespace attention_grid::cpu::AG_TARGET::linear {
namespace {

/// A task's states take about this much, so that they stay in the second-level cache.
constexpr int64_t kStateBytes = 300 << 10;
constexpr int kMostHeads = 32;

class alignas(kCacheLine) Worker {
 public:
  Worker(Arena& arena, const LinearProblem& p, int columns, int heads)
      : chunk_(arena, p, columns),
        states_(arena.tile(heads * p.head_dim, columns)),
        values_(arena.tile(kChunk, columns)) {}

  /// For `heads` heads from that of `part` on. They take turns at each chunk: a model's heads lie
  /// side by side in memory, and one alone would use an eighth of each page that it looks up.
  void run(const Part& part, int heads) {
    const LinearProblem& p = chunk_.p;
    const auto each_head = [&](const auto& visit) {
      for (int i = 0; i < heads; ++i) {
        chunk_.part.head = part.head + i;
        visit(states_.from(i * p.head_dim), i + 1 == heads);
      }
    };
    chunk_.part = part;
    int32_t first = part.sequence.begin;
    int32_t next = chunk_.take(first);
    if (chunk_.count == 1 && can_step()) return each_head([&](Tile, bool) { step(); });
    each_head([&](Tile state, bool) { chunk_.load_state(p.state, state); });
    for (; chunk_.count > 0; first = next, next = chunk_.take(first)) {
      each_head([&](Tile state, bool is_last) {
        const Place later = is_last ? Place{part.head, next} : Place{chunk_.part.head + 1, first};
        chunk_.expect(later, true);
        chunk_.expect_values(p.v, later);
        chunk_.expect_values(p.out, later);
        take_chunk(state, next < part.sequence.end || p.next_state);
      });
    }
    each_head([&](Tile state, bool) { chunk_.store_state(state, p.next_state); });
  }

 private:
  void take_chunk(Tile state, bool advances) {
    chunk_.read_tokens(true);
    chunk_.weigh(true);
    const Tile values = chunk_.view(chunk_.value_rows(chunk_.p.v), values_);
    const Rows rows = chunk_.value_rows(chunk_.p.out);
    const Tile out = chunk_.in_place(rows, chunk_.outputs);
    chunk_.solve(state, values, out);
    if (out.data == chunk_.outputs.data) store_rows(out, rows);
    if (advances) chunk_.advance(state, chunk_.updates, state);
  }

  /// Whether the rows of both states are whole vectors where they lie.
  bool can_step() const {
    const LinearProblem& p = chunk_.p;
    return (!p.state || p.state.column == 1) && p.next_state && p.next_state.column == 1 &&
           p.value_dim % kLanes == 0;
  }

  Tile in_place(const Strided& states) const {
    const Part& part = chunk_.part;
    return {states.at<Real>(part.sequence.index, part.head, 0, part.first_column), states.row};
  }

  /// One token, straight from one state to the next. The delta rule's second pass over a strip
  /// finds it in the cache.
  void step() {
    const LinearProblem& p = chunk_.p;
    chunk_.read_tokens(true);
    load_rows(chunk_.value_rows(p.v), values_);
    const Tile from = p.state ? in_place(p.state) : kZeros;
    const Tile to = in_place(p.next_state);
    const int width = p.head_dim;
    const Real* q = chunk_.queries[0];
    const Real* k = chunk_.keys[0];
    const Real* a = chunk_.factors[0];
    const int a_step = p.per_channel ? 1 : 0;
    for_each_strip<2 * kStripVectors>(chunk_.part.columns, [&]<int Vectors>(int column) {
      Vec u[Vectors] = {};
      for (int d = 0; d < width && p.beta; ++d) {
        const Vec key = splat(k[d] * a[d * a_step]);
        AG_EACH(i, Vectors) u[i] = fma(key, load(from[d] + column + i * kLanes), u[i]);
      }
      const Real beta = p.beta ? chunk_.betas[0] : 1;
      AG_EACH(i, Vectors) u[i] = (load(values_[0] + column + i * kLanes) - u[i]) * beta;
      Vec out[Vectors] = {};
      for (int d = 0; d < width; ++d) {
        const Vec query = splat(q[d]);
        const Vec key = splat(k[d]);
        const Vec factor = splat(a[d * a_step]);
        AG_EACH(i, Vectors) {
          const Vec next = fma(key, u[i], load(from[d] + column + i * kLanes) * factor);
          store(to[d] + column + i * kLanes, next);
          out[i] = fma(query, next, out[i]);
        }
      }
      const auto scale = static_cast<Real>(p.scale);
      AG_EACH(i, Vectors) store(chunk_.outputs[0] + column + i * kLanes, out[i] * scale);
    });
    store_rows(chunk_.outputs, chunk_.value_rows(p.out));
  }

  Chunk chunk_;
  Tile states_;
  Tile values_;
};

}  // namespace

void forward(const LinearProblem& p, Call& call) {
  const int64_t heads = p.sequences.count() * p.heads;
  // Moving a state costs as much as several tokens do, but a step leaves it where it is.
  const double move = p.sequences.longest == 1 ? 1 : 8;
  const double tokens = static_cast<double>(p.sequences.batch) * p.sequences.length +
                        move * static_cast<double>(p.sequences.count());
  const double cost = 3 * tokens * p.heads * p.head_dim * p.value_dim;
  const int workers = call.workers_for(heads * ceil_div(p.value_dim, kLeastColumns), cost);
  const int columns = slice_columns(p, workers);
  const int slices = ceil_div(p.value_dim, columns);
  const int64_t bytes = p.head_dim * tile_stride(columns) * int64_t{sizeof(Real)};
  const bool side_by_side = p.v.head < p.v.row && p.sequences.longest > 1;
  // Twice as many heads of 16 bits fill the same part of a page.
  const int64_t room = kStateBytes * int64_t{sizeof(Real)} / size_of(p.v.dtype);
  const int64_t most = side_by_side ? clamped<int64_t>(room / bytes, 1, kMostHeads) : 1;
  // Each sequence's heads form so many teams. Fewer and larger tasks must still come out even.
  auto teams = ceil_div<int64_t>(p.heads, most);
  const auto largest = [&] { return static_cast<int>(ceil_div<int64_t>(p.heads, teams)); };
  const auto tasks = [&] { return p.sequences.count() * teams * slices; };
  while (largest() > 1 &&
         round_up<int64_t>(tasks(), workers) * largest() * 14 > heads * slices * 15) {
    ++teams;
  }
  touch_pages(&p.out, 1, p.tokens(p.heads, 1), workers, call);
  Worker* own = make_workers<Worker>(call, workers, p, columns, largest());
  call.for_each(workers, tasks(), [&](int worker, int64_t task) {
    [[maybe_unused]] const FlushToZero flush;
    const int64_t head = task / slices * p.heads / teams;
    const int64_t end = (task / slices + 1) * p.heads / teams;
    own[worker].run(part_of(p, head, task % slices, columns), static_cast<int>(end - head));
  });
}

}  // namespace attention_grid::cpu::AG_TARGET::linear
