#include "backend/cuda/sm80/forward_kernel.h"

namespace attention_grid::cuda::sm80 {

template void launch_forward<DType::f16>(Variant, const ForwardJob&, Call&);

}  // namespace attention_grid::cuda::sm80
