find_package(GTest REQUIRED)

# The tests that every back end must pass. Link them with a build of the library and with
# definitions of support/device.h.
add_library(attention_grid_suite OBJECT
  accumulate_test.cpp
  aft_test.cpp
  attention_test.cpp
  faults_test.cpp
  inspect_test.cpp
  int8_test.cpp
  kv_source_test.cpp
  landmark_test.cpp
  linear_test.cpp
  loss_test.cpp
  merge_test.cpp
  paged_test.cpp
  plan_test.cpp
  pooled_test.cpp
  rotary_test.cpp
  selected_test.cpp
  sparse_test.cpp
  support/case.cpp
  support/compare.cpp
  support/reference.cpp
  support/tensor.cpp
  support/visibility.cpp)
target_include_directories(attention_grid_suite
  PUBLIC . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(attention_grid_suite PUBLIC GTest::gtest_main)

set(cpu_tests bad_input_test.cpp memory_test.cpp plan_cache_test.cpp threads_test.cpp
  validation_test.cpp support/arguments.cpp support/cpu_device.cpp support/op_table.cpp)
# The leak test replaces operator new, as the sanitizers do.
if(NOT ATTENTION_GRID_SANITIZE AND NOT ATTENTION_GRID_SANITIZE_THREADS)
  list(APPEND cpu_tests leak_test.cpp)
endif()
add_executable(attention_grid_tests ${cpu_tests})
target_link_libraries(attention_grid_tests PRIVATE attention_grid_suite attention_grid)

# Optimising these would take far longer than running them.
set_source_files_properties(accumulate_test.cpp faults_test.cpp inspect_test.cpp loss_test.cpp
  merge_test.cpp paged_test.cpp ${cpu_tests}
  PROPERTIES COMPILE_OPTIONS -O0)

include(GoogleTest)
gtest_discover_tests(attention_grid_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
  TEST_FILTER -Of/BadInput.*)
# In one process, since starting one for each op would take longer than the tests.
add_test(NAME BadInput COMMAND attention_grid_tests --gtest_filter=Of/BadInput.*)

# The example is built twice: on request here, for the linters, and as a test against the
# installed package.
set(example ${PROJECT_SOURCE_DIR}/examples/cpp)
add_executable(packed_documents EXCLUDE_FROM_ALL ${example}/packed_documents.cpp)
target_link_libraries(packed_documents PRIVATE attention_grid)
if(NOT CMAKE_CROSSCOMPILING)
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
  list(JOIN sanitizers " " link_flags)
  add_test(NAME Package.Installs
    COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  add_test(NAME Package.BuildsTheExample
    COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${example} ${CMAKE_CURRENT_BINARY_DIR}/example
      --build-generator ${CMAKE_GENERATOR}
      --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
        -DCMAKE_EXE_LINKER_FLAGS=${link_flags}
      --test-command packed_documents)
  set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(Package.BuildsTheExample PROPERTIES FIXTURES_REQUIRED installed
    PASS_REGULAR_EXPRESSION "out: 0.00 0.50 1.00 2.00 3.00 5.00 5.50 6.00\ndv: 1.83 1.17 1.00 0.67 0.33 1.83 0.83 0.33")
endif()

foreach(name avx2 avx2_f64 avx512 avx512_bf16 neon_bf16)
  if(TARGET attention_grid_${name})
    add_test(NAME Symbols.${name} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNAMESPACE=${name}
      "-DOBJECTS=$<TARGET_OBJECTS:attention_grid_${name}>" -P ${CMAKE_CURRENT_SOURCE_DIR}/isa_symbols.cmake)
  endif()
endforeach()

if(TARGET attention_grid_avx512 AND NOT ATTENTION_GRID_SANITIZE)
  add_subdirectory(model)
endif()
