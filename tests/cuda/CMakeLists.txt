# Two programs run the shared suite and the tests of this folder on the CUDA back end.
if(CMAKE_CROSSCOMPILING)
  return() # Emulating a GPU under an emulated processor takes too long.
endif()
find_package(GTest REQUIRED)

add_library(cuda_suite OBJECT device.cpp hopper_test.cpp kernels_test.cpp routing_test.cpp
  sort_test.cpp)
target_include_directories(cuda_suite PUBLIC .)
target_link_libraries(cuda_suite PUBLIC attention_grid_suite)

add_library(every_op OBJECT every_op.cpp)
target_link_libraries(every_op PRIVATE attention_grid_suite)
target_compile_options(every_op PRIVATE -O0 -Wno-missing-field-initializers)
target_sources(attention_grid_tests PRIVATE no_device_test.cpp $<TARGET_OBJECTS:every_op>)

# cuda_host_tests needs no GPU and no nvcc. It compiles the kernels as C++ against host/, which
# replaces src/backend/cuda/ptx/ and the runtime, and links them ahead of the library, with a
# copy of the ops that knows of them.
include(${PROJECT_SOURCE_DIR}/src/backend/cuda/sources.cmake)
set(kernels ${cuda_sources} ${hopper_sources})
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
set_source_files_properties(${op_sources} PROPERTIES COMPILE_OPTIONS -O0)
add_executable(cuda_host_tests ${kernels} ${op_sources} host/capture_test.cpp host/device.cpp
  host/device_test.cpp host/driver.cpp host/far_offsets_test.cpp host/fibres.cpp
  host/hazards_test.cpp host/proxies.cpp host/runtime.cpp host/small_card_test.cpp)
target_include_directories(cuda_host_tests PRIVATE host)
target_compile_definitions(cuda_host_tests PRIVATE AG_WITH_CUDA)
target_compile_options(cuda_host_tests PRIVATE -fno-strict-aliasing -Wno-psabi $<$<CONFIG:Release>:-O2>)
# A switch of fibres skips frames, whose guard zones would stay behind on the stack.
set_source_files_properties(host/fibres.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
target_link_libraries(cuda_host_tests PRIVATE cuda_suite every_op attention_grid_suite
  attention_grid ${CMAKE_DL_LIBS})
# Limits.* has too many blocks for the host layer.
add_test(NAME CudaOnHost.Kernels COMMAND cuda_host_tests --gtest_filter=Cuda*)
add_test(NAME CudaOnHost.Suite
  COMMAND cuda_host_tests --gtest_filter=-Cuda*:Hopper*:*InPairs*:Limits.*)
add_test(NAME CudaOnHost.Pairs COMMAND cuda_host_tests --gtest_filter=*InPairs*)
set_tests_properties(CudaOnHost.Pairs PROPERTIES LABELS slow)
add_test(NAME CudaOnHost.Hopper COMMAND cuda_host_tests --gtest_filter=Hopper*)
set_tests_properties(CudaOnHost.Hopper PROPERTIES ENVIRONMENT ATTENTIONGRID_CUDA=hopper)
if(ATTENTION_GRID_SANITIZE)
  set_tests_properties(CudaOnHost.Suite PROPERTIES LABELS slow)
endif()

# scripts/gpu_check.sh runs cuda_gpu_tests.
if(TARGET attention_grid_cuda)
  find_package(CUDAToolkit REQUIRED)
  add_executable(cuda_gpu_tests gpu_device.cpp)
  target_include_directories(cuda_gpu_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(cuda_gpu_tests PRIVATE cuda_suite attention_grid_suite attention_grid)
endif()
