# The sources that reach the GPU only through runtime.h and ptx/. The tests also build them for the
# host.
set(portable_sources
  aft/aft.cu
  aft/carries.cu
  aft/weight_gradient.cu
  attention.cu
  common/gradient_passes.cu
  common/pack.cu
  common/tiles.cu
  portable_ops.cu
  sort.cu)
