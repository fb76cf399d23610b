// The parts of support/device.h that a GPU and the host layer have in common.
#include "support/device.h"

namespace attention_grid::test {

Device test_device() { return {DeviceKind::cuda, 0}; }
bool supports(DType dtype) { return dtype != DType::f64; }

}  // namespace attention_grid::test
