#include "proxies.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <vector>

#include "fibres.h"

namespace attention_grid::cuda::host::proxies {
namespace {

/// An agent is a warp, or a barrier, which stands for the copies that it waits for.
constexpr std::size_t kWarps = 32;
using Clock = std::array<uint32_t, 2 * kWarps>;

/// For each agent, the last access that comes before this point, and the last with a fence between.
struct Knowledge {
  Clock seen{};
  Clock fenced{};

  void learn(const Knowledge& other) {
    for (std::size_t agent = 0; agent < seen.size(); ++agent) {
      seen[agent] = std::max(seen[agent], other.seen[agent]);
      fenced[agent] = std::max(fenced[agent], other.fenced[agent]);
    }
  }
};

struct Access {
  std::size_t agent;
  uint32_t time;
  Use use;
};

struct Barrier {
  std::size_t agent;
  Knowledge arrived{};
  Knowledge ended{};
};

struct Block {
  std::size_t shared_bytes = 0;
  std::array<Knowledge, kWarps> warps{};
  std::array<std::vector<std::byte>, kWarps> at_last_fence{};
  std::map<uint32_t, Barrier> barriers{};
  std::vector<std::vector<Access>> chunks{};  ///< The last generic write, and the reads since.
};

Block block;

bool following() { return !block.chunks.empty(); }
std::size_t warp() { return running.thread.x / 32; }

Barrier& barrier_at(uint32_t name) {
  return block.barriers.try_emplace(name, Barrier{kWarps + block.barriers.size()}).first->second;
}

void record(uint32_t address, Use use, std::size_t agent, Knowledge& knowledge) {
  std::vector<Access>& accesses = block.chunks.at(address / 16);
  if (use == Use::write) accesses.clear();
  accesses.push_back({agent, ++knowledge.seen.at(agent), use});
}

}  // namespace

void begin_block(std::size_t shared_bytes) {
  if (following()) block = {};
  block.shared_bytes = shared_bytes;
}

void begin_following() { block.chunks.resize(block.shared_bytes / 16 + 1); }

void generic_access(uint32_t address, Use use) {
  if (following()) record(address, use, warp(), block.warps[warp()]);
}

void async_access(uint32_t address, Use use) {
  std::vector<Access>& accesses = block.chunks.at(address / 16);
  for (const Access& access : accesses) {
    if (access.time <= block.warps[warp()].fenced[access.agent]) continue;
    if (access.use == Use::write) fault("no proxy fence after a generic write");
    if (use == Use::write) fault("no proxy fence after a generic read");
  }
  if (use == Use::write) accesses.clear();
}

void async_read_of_stores(uint32_t address, std::size_t bytes) {
  const std::vector<std::byte>& fenced = block.at_last_fence[warp()];
  if (fenced.empty() || std::memcmp(&fenced[address], running.shared + address, bytes) != 0) {
    fault("no proxy fence after a plain store");
  }
}

void fence() {
  block.warps[warp()].fenced = block.warps[warp()].seen;
  block.at_last_fence[warp()].assign(running.shared, running.shared + block.shared_bytes);
}

void arrive(uint32_t barrier) {
  if (following()) barrier_at(barrier).arrived.learn(block.warps[warp()]);
}

void land_copy(uint32_t barrier, uint32_t address) {
  Barrier& waiter = barrier_at(barrier);
  record(address, Use::write, waiter.agent, waiter.arrived);
}

void end_phase(uint32_t barrier) {
  if (following()) barrier_at(barrier).ended = barrier_at(barrier).arrived;
}

void observe(uint32_t barrier) {
  if (following()) block.warps[warp()].learn(barrier_at(barrier).ended);
}

}  // namespace attention_grid::cuda::host::proxies
