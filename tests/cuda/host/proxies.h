// The order between the generic proxy and the async proxy, in shared memory.
//
// ldmatrix, stmatrix, cp.async and plain stores use the generic proxy; TMA and wgmma use the async
// one. A barrier does not order the first kind before the second: a proxy fence must lie on the
// way, in the warp that made the access or in one that has learnt of it through barriers. Vector
// clocks follow both. The other direction needs only the wait for the asynchronous operation, which
// the instructions' own host versions enforce.
#pragma once

#include <cstddef>
#include <cstdint>

namespace attention_grid::cuda::host::proxies {

enum class Use : uint8_t { read, write };

/// Nothing is followed until the block sets up an mbarrier, as only the Hopper kernels do.
void begin_block(std::size_t shared_bytes);
void begin_following();

/// The running warp's accesses to the 16 bytes at `address`. An asynchronous one faults unless all
/// generic ones that conflict with it are fenced.
void generic_access(uint32_t address, Use use);
void async_access(uint32_t address, Use use);

/// For memory that plain stores have written: faults if it has changed since the warp's last fence.
void async_read_of_stores(uint32_t address, std::size_t bytes);

void fence();

/// An mbarrier goes by its address, and the hardware barrier `id` by `~id`.
void arrive(uint32_t barrier);
void land_copy(uint32_t barrier, uint32_t address);  ///< A cp.async that the barrier waited for.
void end_phase(uint32_t barrier);
void observe(uint32_t barrier);

}  // namespace attention_grid::cuda::host::proxies
