find_package(GTest REQUIRED)

# The tests that every back end must pass. Link them with a build of the library and with
# definitions of support/device.h.
add_library(attention_grid_suite OBJECT
  aft_test.cpp
  attention_test.cpp
  landmark_test.cpp
  plan_test.cpp
  rotary_test.cpp
  sparse_test.cpp
  support/case.cpp
  support/compare.cpp
  support/reference.cpp
  support/tensor.cpp
  support/visibility.cpp)
target_include_directories(attention_grid_suite
  PUBLIC . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(attention_grid_suite PUBLIC GTest::gtest_main)

add_executable(attention_grid_tests support/cpu_device.cpp)
target_link_libraries(attention_grid_tests PRIVATE attention_grid_suite attention_grid)

include(GoogleTest)
gtest_discover_tests(attention_grid_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
