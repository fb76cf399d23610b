# The sources that reach the GPU only through runtime.h, ptx/ and a few calls of the driver. The
# tests also build them for the host.
set(portable_sources
  aft/aft.cu
  aft/carries.cu
  aft/weight_gradient.cu
  attention.cu
  common/gradient_passes.cu
  common/pack.cu
  common/tiles.cu
  device.cu
  hierarchical/pooled.cu
  hierarchical/tables.cu
  hierarchical/transfers.cu
  landmark/backward.cu
  landmark/choose.cu
  landmark/forward.cu
  landmark/survey.cu
  loss.cu
  portable_ops.cu
  sm80/backward.cu
  sm80/backward_bf16.cu
  sm80/backward_f16.cu
  sm80/backward_f32.cu
  sm80/bias_gradient.cu
  sm80/forward.cu
  sm80/forward_bf16.cu
  sm80/forward_f16.cu
  sm80/forward_f32.cu
  sm80/join_splits.cu
  sort.cu)

# The same for the 90a target alone.
set(hopper_sources
  sm90/backward.cu
  sm90/forward.cu
  sm90/schedule.cu
  sm90/supports.cu
  sm90/tensor_map.cu)
