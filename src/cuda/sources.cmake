# The sources that reach the GPU only through runtime.h and ptx/. The tests also build them for the
# host.
set(portable_sources
  attention.cu
  common/gradient_passes.cu
  common/pack.cu
  common/tiles.cu
  portable_ops.cu
  sort.cu)
