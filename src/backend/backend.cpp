#include "backend/backend.h"

#include "backend/isa.h"

namespace attention_grid {
Call Backend::begin(const Context& context, Device device) {
  if (device.kind == DeviceKind::cuda) return {context, device, {cuda::allocate, cuda::release}};
  return {context, device, Call::host_heap(), selected_isa()};
}

}  // namespace attention_grid
