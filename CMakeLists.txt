cmake_minimum_required(VERSION 3.25)
project(attention_grid VERSION 0.3.0 LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

option(ATTENTION_GRID_TESTS "Build the C++ tests" OFF)
option(ATTENTION_GRID_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
if(ATTENTION_GRID_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-fno-omit-frame-pointer>")
  add_link_options(${sanitizers})
endif()

find_package(Threads REQUIRED)

# The ops are compiled with or without CUDA in mind, and the portable kernels once for each back end.
file(GLOB op_sources CONFIGURE_DEPENDS src/ops/*.cpp)
file(GLOB portable_sources CONFIGURE_DEPENDS src/backend/portable/*.cpp)
file(GLOB sources CONFIGURE_DEPENDS src/core/*.cpp src/plan/*.cpp src/backend/*.cpp src/backend/cpu/*.cpp)
add_library(attention_grid STATIC ${sources} ${op_sources} ${portable_sources})
# GCC vectorises the float16 conversions only if it may compute both sides of a choice.
set_source_files_properties(${portable_sources} PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
add_library(attention_grid::attention_grid ALIAS attention_grid)
target_compile_features(attention_grid PUBLIC cxx_std_20)
target_include_directories(attention_grid
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_link_libraries(attention_grid PRIVATE Threads::Threads)

add_subdirectory(src/backend/cpu)
add_subdirectory(src/backend/cuda)
include(cmake/install.cmake)

# Only the baseline kernels are instrumented: all instruction sets share their threads' logic.
option(ATTENTION_GRID_SANITIZE_THREADS "Build with the thread sanitizer" OFF)
if(ATTENTION_GRID_SANITIZE_THREADS)
  foreach(target attention_grid attention_grid_baseline)
    target_compile_options(${target} PRIVATE -fsanitize=thread -O1 -g1)
  endforeach()
  target_link_options(attention_grid INTERFACE -fsanitize=thread)
endif()

option(ATTENTION_GRID_PYTHON "Build the Python extension" OFF)
if(ATTENTION_GRID_PYTHON)
  add_subdirectory(bindings)
endif()

if(ATTENTION_GRID_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/cuda)
endif()
