#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <bit>
#include <stdexcept>
#include <string>

#include "backend/cuda/runtime.h"
#include "backend/cuda/sm90/tensor_map.h"

namespace attention_grid::cuda::sm90 {
namespace {

/// Asks the runtime for the driver's function, so that the library does not link to the driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault),
        "find cuTensorMapEncodeTiled in the driver");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

ptx::TensorMap make_tensor_map(const Strided& x, Extents extents, int rows) {
  static const auto encode = find_encoder();
  const auto size = [](int64_t n) { return static_cast<cuuint64_t>(n); };
  const cuuint64_t sizes[] = {size(extents.columns), size(extents.rows), size(extents.heads),
                              size(extents.batch)};
  const cuuint64_t strides[] = {size(2 * x.row), size(2 * x.head), size(2 * x.batch)};
  const cuuint32_t box[] = {64, static_cast<cuuint32_t>(rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, x.data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("AttentionGrid: CUDA could not describe a tensor for TMA: error " +
                             std::to_string(status));
  }
  return std::bit_cast<ptx::TensorMap>(map);
}

}  // namespace attention_grid::cuda::sm90
