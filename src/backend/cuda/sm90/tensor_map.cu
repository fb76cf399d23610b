#include <cuda.h>

#include <bit>
#include <stdexcept>
#include <string>

#include "backend/cuda/runtime.h"
#include "backend/cuda/sm90/source.h"

namespace attention_grid::cuda::sm90 {

ptx::TensorMap make_tensor_map(const Strided& x, Extents extents, int rows) {
  static const auto encode = AG_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  const auto size = [](int64_t count, int64_t stride) {
    return static_cast<cuuint64_t>(stride == 0 ? 1 : count);
  };
  const auto bytes = [&](int64_t stride) {
    return static_cast<cuuint64_t>(2 * (stride == 0 ? extents.columns : stride));
  };
  const cuuint64_t sizes[] = {size(extents.columns, 1), size(extents.rows, x.row),
                              size(extents.heads, x.head), size(extents.batch, x.batch)};
  const cuuint64_t strides[] = {bytes(x.row), bytes(x.head), bytes(x.batch)};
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
