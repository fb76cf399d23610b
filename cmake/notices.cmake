# The extension holds code of nanobind and of its hash map, whose licences must go with a wheel.
set(notices ${SKBUILD_METADATA_DIR}/licenses)
execute_process(COMMAND "${Python_EXECUTABLE}" -c
  "from importlib.metadata import distribution as d; print(d('nanobind').read_text('licenses/LICENSE'))"
  OUTPUT_FILE ${CMAKE_CURRENT_BINARY_DIR}/LICENSE.nanobind COMMAND_ERROR_IS_FATAL ANY)
file(READ ${nanobind_ROOT}/../ext/robin_map/include/tsl/robin_map.h header)
string(REGEX REPLACE "\n#ifndef.*" "\n" notice "${header}")
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/LICENSE.robin-map "${notice}")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/LICENSE.nanobind
  ${CMAKE_CURRENT_BINARY_DIR}/LICENSE.robin-map DESTINATION ${notices} COMPONENT python)
