#include "backend/cpu/aft/tiling.h"

#include "backend/cpu/tile/rows.h"

namespace attention_grid::cpu::AG_TARGET::aft {
namespace {

constexpr int32_t kChunk = 128;
constexpr int32_t kFullChunk = 96;  // Whole register blocks, both as rows and as columns.
constexpr int32_t kLeastPart = 16;

// With this many blocks to share out, a short sequence is one chunk, which needs no carries.
constexpr int64_t kFewBlocks = 4;

// Whole rows are read from memory twice as fast as pieces of 256 bytes.
constexpr int32_t kBlockChannels = 256;

constexpr int32_t kGranule = 32;
constexpr int64_t kEnoughTasks = 64;

// Under a kernel a task has this many elements or more, to pay for writing out its gradient.
constexpr int64_t kKernelElements = int64_t{kChunk} * kBlockChannels;

int64_t count_batch_groups(const Tiling& t) {
  const int64_t affordable =
      clamped<int64_t>(t.p.batch * t.chunk * t.channels / kKernelElements, 1, t.p.batch);
  return lesser(ceil_div(kEnoughTasks, t.chunks * t.blocks / t.p.batch), affordable);
}

int64_t count_groups(const Tiling& t) {
  const Extents& weights = t.p.weight_extents;
  if (weights.batch > 1) return weights.batch;
  // Each group pays for the chunk's weights, and for a slab of their gradient.
  const int64_t whole_blocks = t.blocks * lesser(t.channels, kBlockChannels) / kBlockChannels;
  const int64_t affordable =
      lesser(t.p.weights ? whole_blocks : t.blocks, 2 * t.p.batch * t.p.channels / weights.columns);
  return greater<int64_t>(1, lesser(ceil_div(kEnoughTasks, t.chunks), affordable));
}

/// None where no block needs a copy: in a huge page, scratch that is never used is still cleared.
int32_t spare_rows(const Tiling& t, const Strided& tensor, int head_dim) {
  const bool in_place =
      head_dim == 1 && lies_like_a_tile(tensor, t.channels) && t.p.channels % kLanes == 0;
  return in_place ? 0 : t.most_tokens;
}

}  // namespace

Tiling::Tiling(const AftProblem& problem, bool is_backward, const Call& call)
    : p(problem), backward(is_backward), reach(p.reach(backward)) {
  const bool dense = p.form == AftForm::dense;
  const bool full = dense && !p.causal;
  granule = p.uniform() ? kChunk : kGranule;
  const int32_t even =
      round_up(ceil_div(p.channels, ceil_div(p.channels, kBlockChannels)), kLeastChannels);
  set_channels(greater(even / p.head_dim, 1) * p.head_dim);
  if (p.line != p.length) {
    chunk = greater(ceil_div(kChunk, p.line), 4 * p.lines) * p.line;
  } else if (p.weights && !dense && p.length <= 2 * kChunk && blocks >= kFewBlocks) {
    chunk = p.length;
  } else {
    chunk = full ? kFullChunk : kChunk;
  }
  chunk = lesser(chunk, p.length);
  most_tokens = lesser(p.length, chunk + p.left + p.right + 2 * (p.lines * p.line + kGranule));
  chunks = ceil_div(p.length, chunk);
  whole = !p.uniform() && (full || chunks == 1);
  if (p.form == AftForm::kernel) batch_groups = count_batch_groups(*this);
  groups = p.form == AftForm::kernel ? blocks / p.batch * batch_groups : count_groups(*this);
  const double taps = (p.left + p.right + 1.0) * (2 * p.lines + 1);
  const double cost = static_cast<double>(p.batch) * p.length * p.channels * (2 * taps + 50);
  workers = call.workers_for(INT32_MAX, cost);

  // So far the shape alone has decided. More workers get only divisions that change no result.
  if (!p.weights || p.form == AftForm::kernel || !(backward || full)) {
    add_groups();
  } else if (p.weight_extents.rows > 1) {
    parts = static_cast<int32_t>(
        greater<int64_t>(lesser<int64_t>(workers / tasks(), chunk / kLeastPart), 1));
  }
  shared = whole && chunks * parts > 1;
  workers = static_cast<int>(lesser<int64_t>(workers, tasks()));
}

void Tiling::set_channels(int32_t count) {
  channels = lesser(count, p.channels);
  width = round_up(channels, kVectors * kLanes / 2);
  blocks = p.batch * ceil_div(p.channels, channels);
}

/// Narrow blocks are slower to read, so they come last.
void Tiling::add_groups() {
  const int64_t wanted = 2 * (workers - int64_t{1});
  const bool any_groups = !backward || !p.weights;
  const int64_t most_tasks = chunks * (any_groups ? blocks : groups);
  int64_t unit = p.head_dim;
  while (unit % kLeastChannels != 0) unit *= 2;
  if (most_tasks < workers && (channels % unit == 0 || channels == p.channels)) {
    const int64_t narrow =
        round_up(ceil_div<int64_t>(channels, ceil_div(wanted, most_tasks)), unit);
    set_channels(static_cast<int32_t>(lesser<int64_t>(narrow, channels)));
  }
  if (p.form == AftForm::kernel) groups = blocks / p.batch * batch_groups;
  if (any_groups && tasks() < wanted) {
    groups = ceil_div(blocks, greater<int64_t>(blocks * chunks / wanted, 1));
  }
}

Tokens Tiling::targets_of(int64_t task) const {
  const Tokens all = chunk_with(task / groups / parts * chunk);
  const int64_t part = task / groups % parts;
  return {static_cast<int32_t>(all.begin + all.count() * part / parts),
          static_cast<int32_t>(all.begin + all.count() * (part + 1) / parts)};
}

Block Tiling::block_at(int64_t index) const {
  // Neighbours share their weights: those of a kernel differ by channel, and others by sequence.
  const int64_t across = blocks / p.batch;
  const bool by_channel = p.form == AftForm::kernel;
  const auto first = static_cast<int32_t>(by_channel ? index / p.batch : index % across) * channels;
  return {by_channel ? index % p.batch : index / across, first,
          lesser(channels, p.channels - first)};
}

Port::Port(Arena& arena, const Tiling& tiling, const Strided& tensor, int head_dim)
    : tensor_(tensor),
      head_dim_(head_dim),
      spare_(arena.tile(spare_rows(tiling, tensor, head_dim), tiling.width + kLanes)),
      heads_(head_dim == 1 ? spare_ : arena.tile(tiling.most_tokens, tiling.width / head_dim)) {}

void Port::open(Block block, Tokens tokens) {
  block_ = block;
  tokens_ = tokens;
  const bool in_place = head_dim_ == 1 && lies_like_a_tile(tensor_, block.channels);
  tile = in_place ? Tile{tensor_.at<Real>(block.b, 0, tokens.begin, block.first), tensor_.row}
                  : spare_;
}

void Port::copy(bool is_store) const {
  int64_t offsets[kGranule];
  for (int row = 0; row < tokens_.count(); row += kGranule) {
    const Rows rows = {tensor_, offsets, lesser(kGranule, tokens_.count() - row),
                       block_.channels / head_dim_, block_.first / head_dim_};
    for (int i = 0; i < rows.count; ++i) {
      offsets[i] = tensor_.offset(block_.b, 0, tokens_.begin + row + i);
    }
    if (is_store) {
      store_rows(heads_.from(row), rows);
    } else {
      load_rows(rows, heads_.from(row));
    }
  }
}

void Port::read(Block block, Tokens tokens) {
  open(block, tokens);
  if (tile.data != spare_.data) return;
  copy(false);
  if (head_dim_ == 1) return;
  const int size = head_dim_;
  for (int row = 0; row < tokens.count(); ++row) {
    const Real* head = heads_[row];
    Real* to = spare_[row];
    for (int c = 0; c < block.channels; c += size) fill(to + c, size, *head++);
    store(to + block.channels, Vec{});
  }
}

void Port::commit() {
  if (tile.data != spare_.data) return;
  const int size = head_dim_;
  for (int row = 0; size > 1 && row < tokens_.count(); ++row) {
    Real* head = heads_[row];
    for (const Real* from = spare_[row]; from < spare_[row] + block_.channels; from += size) {
      Vec lanes = {};
      int c = 0;
      for (; c + kLanes <= size; c += kLanes) lanes += load(from + c);
      Real total = c == 0 ? 0 : sum_lanes(lanes);
      for (; c < size; ++c) total += from[c];
      *head++ = total;
    }
  }
  copy(true);
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
