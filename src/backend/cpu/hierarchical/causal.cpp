// The causal form. A chunk's queries see its own nodes, and one block from each level above its
// summit at which it lies in a right-hand block. Those levels form the *upper* pyramid of a head.
#include "backend/cpu/attention/gradient.h"
#include "backend/cpu/attention/walker.h"
#include "backend/cpu/hierarchical/chunk.h"
#include "backend/cpu/hierarchical/entry.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

constexpr int kChunkTokens = 256;

/// Rows of keys and of values, or of their gradients.
struct Pair {
  Pair(Arena& arena, int rows, const Problem& problem)
      : tiles{arena.rows(rows, problem.head_dim), arena.rows(rows, problem.value_dim)} {}

  void clear(int rows) const {
    for (const Tile tile : tiles) fill(tile.data, rows * tile.stride, 0);
  }

  Tile tiles[2];
};

struct Upper : Nodes {
  Upper(Arena& arena, const Pyramid& pyramid, const Problem& problem, bool training)
      : Nodes(arena, pyramid),
        means(arena, size(), problem),
        gradients(arena, training ? size() : 0, problem) {}

  Pair means;
  Pair gradients;
};

/// What the workers share. A *chain* is the chunks of one KV head of one sequence.
struct Chains {
  Chains(const HierarchicalProblem& problem, bool training, Call& call)
      : given(problem.attention),
        tokens(sequence_of_tokens(problem, call)),
        shape(chunk_shape(problem.pyramid, kChunkTokens)),
        chunks(ceil_div(tokens.length, shape.length)),
        upper_shape(chunks * shape.block, shape.block, false),
        far_rows(chunks == 1 ? 0 : upper_shape.levels * shape.block),
        count(given.batch * given.kv_heads),
        uppers(chunks == 1 ? nullptr
                           : make_workers<Upper>(call, count, upper_shape, given, training)) {}

  Site site(int64_t chain, int64_t chunk) const {
    return {chain / given.kv_heads, static_cast<int32_t>(chain % given.kv_heads),
            static_cast<int32_t>(chunk)};
  }

  const Problem& given;
  Sequence tokens;
  Pyramid shape;
  int32_t chunks;
  Pyramid upper_shape;
  int32_t far_rows;  ///< The most that a chunk sees of the upper pyramid.
  int64_t count;
  Upper* uppers;
};

/// Presents a chunk to the engine. The keys' rows are its nodes and then the far ones. Their slots
/// are the far ones and then, from a new block of the engine on, the lists of Pyramid::near.
class Local {
 public:
  Local(Arena& arena, const Chains& chains)
      : problem(chains.given),
        chunk(arena, chains.shape),
        rows(chunk.size() + chains.far_rows),
        means(arena, rows, problem),
        chains_(chains),
        near_(round_up(chains.far_rows, kBlock)),
        biases_(arena.take<Real>(rows)),
        key_rows_(arena.take<int32_t>(near_ + chains.shape.slots)),
        query_rows_(arena.take<int32_t>(chains.shape.length)),
        lists_(arena.take<Span>(chains.shape.length)),
        spans_(arena.take<RowSpans>(chains.shape.length)) {
    problem.kv.k = as_tensor(means.tiles[0]);
    problem.kv.v = as_tensor(means.tiles[1]);
    problem.mods.bias = as_tensor({biases_, 0});
    problem.plan.keys = near_ + chains.shape.slots;
    problem.plan.query_rows.data = query_rows_;
    problem.plan.key_rows.data = key_rows_;
    problem.plan.key_counts.data = &problem.plan.keys;
    problem.plan.spans.data = spans_;
    problem.plan.has_fixed_spans = true;
    if (key_rows_ == nullptr) return;
    const Pyramid& shape = chains.shape;
    for (int slot = 0; slot < near_; ++slot) key_rows_[slot] = chunk.size() + slot;
    for (int slot = 0; slot < shape.slots; ++slot) {
      key_rows_[near_ + slot] = greater(shape.node_in(slot), 0);
    }
    for (int token = 0; token < shape.length; ++token) {
      const Span list = shape.spans_of(token).near;
      lists_[token] = {near_ + list.begin, near_ + list.end};
    }
  }

  /// Writes a chunk's summit into the upper pyramid.
  void lift(int64_t chain, int64_t index) {
    chunk.assign(chains_.tokens, chains_.site(chain, index));
    gather();
    const Upper& upper = chains_.uppers[chain];
    const int block = chunk.shape.block;
    for (int i = 0; i < block; ++i) {
      upper.counts[index * block + i] = chunk.counts[chunk.summit() + i];
    }
    for (int i = 0; i < 2; ++i) {
      copy_rows(means.tiles[i].from(chunk.summit()), upper.means.tiles[i].from(index * block),
                block, width(i));
    }
  }

  /// Makes `problem` that of a chunk, and returns its number of queries.
  int enter(int64_t chain, int64_t index) {
    chunk.assign(chains_.tokens, chains_.site(chain, index));
    const int32_t far = chunk.shape.block * __builtin_popcount(chunk.site.index);
    const int32_t first_query = chains_.given.plan.keys - chains_.given.plan.queries;
    int32_t& queries = problem.plan.queries = 0;
    for (int token = 0; token < chunk.length; ++token) {
      if (chunk.rows[token] < first_query) continue;
      query_rows_[queries] = chunk.rows[token] - first_query;
      spans_[queries++] = chunk.counts[token] == 0 ? RowSpans{} : RowSpans{lists_[token], {0, far}};
    }
    if (queries == 0) return 0;
    gather();
    write_biases(chunk.counts, biases_, chunk.size());
    for_each_far_block([&](int row, int node) {
      const Upper& upper = chains_.uppers[chain];
      write_biases(upper.counts + node, biases_ + row, chunk.shape.block);
      for (int i = 0; i < 2; ++i) {
        copy_rows(upper.means.tiles[i].from(node), means.tiles[i].from(row), chunk.shape.block,
                  width(i));
      }
    });
    return queries;
  }

  /// Calls `body(row, node)` with the first row here, and the first node in the upper pyramid.
  void for_each_far_block(const auto& body) const {
    const int block = chunk.shape.block;
    int row = chunk.size();
    for (int level = 0, own = chunk.site.index; own != 0; ++level, own /= 2) {
      if (own % 2 == 0) continue;
      body(row, chains_.upper_shape.starts[level] + (own - 1) * block);
      row += block;
    }
  }

  HeadGroup head_group() const {
    const int32_t group = problem.group();
    return {chunk.site.b, chunk.site.kv_head * group, chunk.site.kv_head, group};
  }

  int width(int which) const { return which == 0 ? problem.head_dim : problem.value_dim; }

  Problem problem;
  Chunk chunk;
  int rows;
  Pair means;

 private:
  void gather() const {
    const Strided tensors[] = {chains_.given.kv.k, chains_.given.kv.v};
    for (int i = 0; i < 2; ++i) {
      chunk.gather(tensors[i], chunk.site.kv_head, width(i), chunk.shares, means.tiles[i]);
    }
  }

  const Chains& chains_;
  int near_;
  Real* biases_;
  int32_t* key_rows_;
  int32_t* query_rows_;
  Span* lists_;
  RowSpans* spans_;
};

struct Forward {
  static constexpr int kPanels = kChunkTokens / kPanel;

  Forward(Arena& arena, const Chains& chains)
      : local(arena, chains), walker(arena, local.problem, nullptr, kPanels) {}

  void attend(int64_t chain, int64_t index) {
    const int64_t members = int64_t{local.enter(chain, index)} * local.problem.group();
    for (int64_t first = 0; first < members; first += kChunkTokens) {
      walker.run(local.head_group(), first, kPanels);
    }
  }

  Local local;
  Walker<Tiled> walker;
};

/// The chunks of a chain go from the last to the first, and take turns to add to the gradient of
/// the upper pyramid. Only later chunks see a chunk's ancestors, so theirs is then complete.
class Backward {
 public:
  Backward(Arena& arena, const Chains& chains, const Gradients& gradients)
      : local(arena, chains),
        chains_(chains),
        gradients_(gradients),
        sums_(arena, local.rows, local.problem),
        engine_(arena, local.problem, gradients, nullptr, Gradient::kMembers / kPanel) {}

  void attend(int64_t chain, int64_t index, const OrderedReduction& reduction) {
    const int64_t members = int64_t{local.enter(chain, index)} * local.problem.group();
    const Chunk& chunk = local.chunk;
    sums_.clear(chunk.size() + chunk.shape.block * __builtin_popcount(chunk.site.index));
    const KeySums to = {as_tensor(sums_.tiles[0]), as_tensor(sums_.tiles[1]), false, nullptr,
                        nullptr};
    for (int64_t first = 0; first < members; first += Gradient::kMembers) {
      engine_.run(local.head_group(), first, to);
    }

    reduction.wait(OrderedReduction::kEnd);
    local.for_each_far_block([&](int row, int node) {
      for (int i = 0; i < chunk.shape.block; ++i) {
        add(chains_.uppers[chain].gradients, node + i, 1, sums_, row + i);
      }
    });
    reduction.pass(OrderedReduction::kEnd);

    if (index + 1 < chains_.chunks) inherit(chains_.uppers[chain]);
    const Strided tensors[] = {gradients_.k, gradients_.v};
    for (int i = 0; i < 2; ++i) {
      chunk.spread(sums_.tiles[i], local.width(i), chunk.shares);
      chunk.scatter(sums_.tiles[i], tensors[i], chunk.site.kv_head, local.width(i));
    }
  }

  Local local;

 private:
  void add(const Pair& to, int row, Real factor, const Pair& from, int from_row) const {
    for (int i = 0; i < 2; ++i) {
      mix_rows(to.tiles[i][row], factor, from.tiles[i][from_row], 1, to.tiles[i][row],
               local.width(i));
    }
  }

  /// Gives the summit its share of the gradients of its ancestors, of which only those in left-hand
  /// blocks have any.
  void inherit(const Upper& upper) const {
    const Chunk& chunk = local.chunk;
    for (int i = 0; i < chunk.shape.block; ++i) {
      const int own = chunk.site.index * chunk.shape.block + i;
      for (int level = 0; level < upper.shape.levels && upper.counts[own] != 0; ++level) {
        if ((chunk.site.index >> level) % 2 != 0) continue;
        const int node = upper.shape.starts[level] + (own >> level);
        add(sums_, chunk.summit() + i, upper.counts[own] / upper.counts[node], upper.gradients,
            node);
      }
    }
  }

  const Chains& chains_;
  const Gradients& gradients_;
  Pair sums_;
  Gradient engine_;
};

/// Makes the workers, and with them the upper pyramids. No query sees the last chunk's summit.
template <class Worker>
Worker* start(const Chains& chains, int workers, bool training, Call& call, const auto&... more) {
  auto* team = make_workers<Worker>(call, workers, chains, more...);
  const int32_t seen = chains.chunks - 1;
  if (seen == 0) return team;
  call.for_each(workers, chains.count * seen, [=](int worker, int64_t task) {
    team[worker].local.lift(task / seen, task % seen);
  });
  call.for_each(workers, chains.count, [&](int /*worker*/, int64_t chain) {
    Upper& upper = chains.uppers[chain];
    const int length = seen * chains.shape.block;
    upper.count(length);
    for (const Tile tile : upper.means.tiles) {
      upper.pool(tile, static_cast<int>(tile.stride), upper.shares);
    }
    if (training) upper.gradients.clear(upper.size());
  });
  return team;
}

}  // namespace

void causal_hierarchy(const HierarchicalProblem& problem, Call& call) {
  const Chains chains(problem, false, call);
  const int64_t tasks = chains.count * chains.chunks;
  const int workers = call.workers_for(tasks, hierarchy_cost(problem));
  auto* team = start<Forward>(chains, workers, false, call);
  // What was lifted last is the most likely to be in cache still.
  call.for_each(workers, tasks, [&](int worker, int64_t task) {
    team[worker].attend((tasks - 1 - task) / chains.chunks, (tasks - 1 - task) % chains.chunks);
  });
}

void causal_hierarchy_backward(const HierarchicalProblem& problem, const Gradients& gradients,
                               Call& call) {
  const Chains chains(problem, true, call);
  const int64_t tasks = chains.count * chains.chunks;
  const int workers = call.workers_for(tasks, 2.5 * hierarchy_cost(problem));
  auto* team = start<Backward>(chains, workers, true, call, gradients);
  auto* progress = call.allocate<OrderedReduction::Progress>(tasks);
  for (int64_t task = 0; task < tasks; ++task) progress[task].passed = 0;
  call.for_each(workers, tasks, [&](int worker, int64_t task) {
    const OrderedReduction reduction(task < chains.count ? nullptr : progress + task - chains.count,
                                     progress + task, true);
    team[worker].attend(task % chains.count, chains.chunks - 1 - task / chains.count, reduction);
  });
}

}  // namespace attention_grid::cpu::AG_TARGET
