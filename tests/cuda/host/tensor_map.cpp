// backend/cuda/sm90/tensor_map.h on the host.
#include "backend/cuda/sm90/tensor_map.h"

namespace attention_grid::cuda::sm90 {

ptx::TensorMap make_tensor_map(const Strided& x, Extents extents, int rows) {
  return {x, extents, rows};
}

}  // namespace attention_grid::cuda::sm90
