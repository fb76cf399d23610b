# The CUDA back end is built when there is nvcc and either a list of architectures
# (CMAKE_CUDA_ARCHITECTURES or CUDAARCHS, such as "80;90a") or a GPU to take one from.
find_program(CMAKE_CUDA_COMPILER nvcc HINTS /usr/local/cuda/bin)
if(CMAKE_CUDA_ARCHITECTURES)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
elseif(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(architectures $ENV{CUDAARCHS})
else()
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]" architectures "${capabilities}")
  list(TRANSFORM architectures REPLACE "\\." "")
  list(TRANSFORM architectures REPLACE "^90$" "90a")
  list(REMOVE_DUPLICATES architectures)
endif()

if(CMAKE_CUDA_COMPILER AND architectures)
  set(usable ON)
else()
  set(usable OFF)
endif()
set(ATTENTION_GRID_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
if(NOT ATTENTION_GRID_CUDA OR (ATTENTION_GRID_CUDA STREQUAL "AUTO" AND NOT usable))
  message(STATUS "AttentionGrid: building without CUDA")
  target_sources(attention_grid PRIVATE absent.cpp)
  return()
elseif(NOT usable)
  message(FATAL_ERROR "ATTENTION_GRID_CUDA needs nvcc, and a GPU or a list like CUDAARCHS='80;90a'")
endif()
message(STATUS "AttentionGrid: building for CUDA architectures ${architectures}")

# CMake 3.25 knows neither the suffix of "90a" nor nvcc's C++20 switch, so both are plain options.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

# Compiles the sources that follow `targets`, a list of architectures, into the library.
function(attention_grid_add_kernels name targets)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  set(options -std=c++20 --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
  list(TRANSFORM targets REPLACE "-real$" "")
  foreach(target IN LISTS targets)
    list(APPEND options -gencode=arch=compute_${target},code=sm_${target})
  endforeach()
  # The driver compiles the PTX of the newest portable architecture for later GPUs.
  list(FILTER targets INCLUDE REGEX "^[0-9]+$")
  list(SORT targets COMPARE NATURAL)
  list(POP_BACK targets newest)
  if(newest)
    list(APPEND options -gencode=arch=compute_${newest},code=compute_${newest})
  endif()
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
  target_sources(attention_grid PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

include(sources.cmake)
attention_grid_add_kernels(attention_grid_cuda "${architectures}" ${portable_sources} runtime.cu)

option(ATTENTION_GRID_FORBID_SPILLS "Fail when a kernel of sm80/ spills registers" OFF)
if(ATTENTION_GRID_FORBID_SPILLS)
  list(FILTER portable_sources INCLUDE REGEX "^sm80/")
  set_source_files_properties(${portable_sources} PROPERTIES
    COMPILE_OPTIONS -Xptxas=--warning-as-error)
endif()

if(architectures MATCHES "90a")
  attention_grid_add_kernels(attention_grid_sm90 90a ${hopper_sources} sm90/tensor_map.cu)
else()
  target_sources(attention_grid PRIVATE without_sm90.cpp)
endif()

# The static runtime loads the driver on first use, so the library also loads where there is none.
set_target_properties(attention_grid PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(attention_grid PRIVATE ${CUDA_cudart_static_LIBRARY} ${CMAKE_DL_LIBS} rt)
