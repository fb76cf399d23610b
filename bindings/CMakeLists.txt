option(ATTENTION_GRID_PYTHON_IN_PLACE "Build the extension into python/AttentionGrid" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
# Only the headers of XLA's foreign function interface: nothing is linked against jaxlib.
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# The schemas register themselves, so they cannot come from a static library.
file(GLOB sources CONFIGURE_DEPENDS *.cpp xla/*.cpp ${PROJECT_SOURCE_DIR}/src/ops/schemas/*.cpp)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN attention_grid ${sources})
target_include_directories(_native PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_include_directories(_native SYSTEM PRIVATE "${jaxlib_root}/include")
target_compile_definitions(_native PRIVATE ATTENTION_GRID_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE attention_grid ${CMAKE_DL_LIBS})

if(ATTENTION_GRID_PYTHON_IN_PLACE OR SKBUILD_STATE STREQUAL "editable")
  set_target_properties(_native PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/python/AttentionGrid")
endif()
# An editable install is a plain path to the sources, since editors cannot follow an import hook.
if(SKBUILD_STATE STREQUAL "editable")
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/AttentionGrid.pth "${PROJECT_SOURCE_DIR}/python\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/AttentionGrid.pth DESTINATION . COMPONENT python)
else()
  install(TARGETS _native LIBRARY DESTINATION AttentionGrid COMPONENT python EXCLUDE_FROM_ALL)
endif()
if(SKBUILD)
  include(${PROJECT_SOURCE_DIR}/cmake/notices.cmake)
endif()
