file(GLOB kernel_sources CONFIGURE_DEPENDS */*.cpp)

# Compiles the kernels into the namespace `name`, with arithmetic in `real` and the given flags.
# They are optimised in every build type, so that nothing shared is left out of line.
function(add_kernel_target name real)
  set(target attention_grid_${name})
  # A target that multiplies pairs of bf16 leaves some ops to the one that it is named after.
  if(name MATCHES "(.*)_bf16")
    set(pairs AG_PAIRS AG_UNPAIRED_TARGET=${CMAKE_MATCH_1})
    list(FILTER kernel_sources EXCLUDE REGEX "/(aft|linear)/[^/]*$")
    list(APPEND kernel_sources aft/entry.cpp linear/entry.cpp)
  endif()
  add_library(${target} OBJECT ${kernel_sources})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE AG_TARGET=${name} AG_REAL=${real} ${pairs}
    $<$<STREQUAL:${real},double>:AG_DOUBLE>)
  target_compile_options(${target} PRIVATE -O2 -ffp-contract=off -fno-math-errno -Wno-psabi
    ${oldest} ${ARGN})
  target_sources(attention_grid PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# GCC interleaves independent exponentials only when it schedules before allocating registers.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(aft/backward.cpp aft/forward.cpp
    PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
  set_source_files_properties(attention/softmax.cpp landmark/gates.cpp
    PROPERTIES COMPILE_OPTIONS -fschedule-insns)
endif()

# The flags choose each target's vector layer, so a -march=native of the user's must not reach it.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(oldest -march=x86-64)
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
  set(bf16 -march=armv8.2-a+bf16)
  if(APPLE) # Zig, which cross-compiles for it, does not know that name.
    set(bf16 "SHELL:-Xclang -target-feature -Xclang +bf16")
  endif()
  add_kernel_target(neon_bf16 float -DAG_NEON ${bf16})
  add_kernel_target(neon_f64 double -DAG_NEON)
endif()
