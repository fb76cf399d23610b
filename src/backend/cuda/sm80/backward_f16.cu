#include "backend/cuda/sm80/backward_kernel.h"

namespace attention_grid::cuda::sm80 {

template int backward_bytes<DType::f16>(Variant);
template void launch_backward<DType::f16>(Variant, const BackwardJob&, Call&);

}  // namespace attention_grid::cuda::sm80
