# The sources that reach the GPU only through runtime.h and ptx/: those for every architecture, and
# those for the 90a target alone. The tests also build them for the host.
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cu)
list(FILTER cuda_sources EXCLUDE REGEX "/runtime\\.cu$")
set(hopper_sources ${cuda_sources})
list(FILTER hopper_sources INCLUDE REGEX "/sm90/[^/]*$")
list(REMOVE_ITEM cuda_sources ${hopper_sources})
list(APPEND cuda_sources ${portable_sources})
set_source_files_properties(${portable_sources} PROPERTIES COMPILE_DEFINITIONS AG_ON_CUDA)
