target_sources(attention_grid PRIVATE backend.cpp isa.cpp)

set(kernel_sources
  kernels.cpp
  hierarchical/bidirectional.cpp
  hierarchical/causal.cpp
  hierarchical/chunk.cpp
  landmark/choose.cpp
  landmark/entry.cpp
  landmark/gates.cpp
  landmark/survey.cpp
  loss/loss.cpp
  rotary/rotate.cpp
  tile/product.cpp
  tile/rows.cpp
  weights/weights.cpp
  attention/backward.cpp
  attention/decode.cpp
  attention/forward.cpp
  attention/gradient.cpp
  attention/logits.cpp
  attention/panel.cpp
  attention/softmax.cpp
  attention/tiled.cpp)

set(aft_sources
  aft/backward.cpp
  aft/decode.cpp
  aft/forward.cpp
  aft/gather.cpp
  aft/kernel_mixer.cpp
  aft/mixer.cpp
  aft/slabs.cpp
  aft/tiling.cpp)

# Compiles the kernels into the namespace `name`, with arithmetic in `real` and the given flags.
# They are optimised in every build type, so that nothing shared is left out of line.
function(add_kernel_target name real)
  set(target attention_grid_${name})
  add_library(${target} OBJECT ${kernel_sources})
  if(NOT name MATCHES "bf16")
    target_sources(${target} PRIVATE ${aft_sources})
  endif()
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE AG_TARGET=${name} AG_REAL=${real}
    $<$<STREQUAL:${real},double>:AG_DOUBLE>)
  target_compile_options(${target} PRIVATE -O2 -ffp-contract=off -fno-math-errno -Wno-psabi ${ARGN})
  target_sources(attention_grid PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# GCC interleaves independent exponentials only when it schedules before allocating registers.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(aft/backward.cpp aft/forward.cpp
    PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
  set_source_files_properties(attention/softmax.cpp landmark/gates.cpp
    PROPERTIES COMPILE_OPTIONS -fschedule-insns)
endif()

add_kernel_target(baseline float)
add_kernel_target(baseline_f64 double)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernel_target(avx2 float ${avx2})
  add_kernel_target(avx2_f64 double ${avx2})
  add_kernel_target(avx512 float ${avx512})
  add_kernel_target(avx512_bf16 float ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_target(neon float -DAG_NEON)
  add_kernel_target(neon_f64 double -DAG_NEON)
endif()
