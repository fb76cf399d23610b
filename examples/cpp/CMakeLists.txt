cmake_minimum_required(VERSION 3.25)
project(attention_grid_example LANGUAGES CXX)

find_package(attention_grid 0.1 REQUIRED)
add_executable(packed_documents packed_documents.cpp)
target_link_libraries(packed_documents PRIVATE attention_grid::attention_grid)
