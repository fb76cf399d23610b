#include "backend/cuda/sm80/backward_kernel.h"

namespace attention_grid::cuda::sm80 {

template int backward_bytes<DType::f32>(Variant);
template void launch_backward<DType::f32>(Variant, const BackwardJob&, Call&);

}  // namespace attention_grid::cuda::sm80
