# Fails if a kernel object defines a function outside its target's namespace. The linker could use
# that copy, compiled for one instruction set, on a processor that lacks it.
# Variables: NM, NAMESPACE, and OBJECTS, a list.
execute_process(COMMAND ${NM} --extern-only --defined-only --demangle ${OBJECTS}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]*" functions "${symbols}")
if(NOT functions)
  message(FATAL_ERROR "No functions found in ${OBJECTS}")
endif()
list(FILTER functions EXCLUDE REGEX "cpu::${NAMESPACE}::|__clang_call_terminate")
if(functions)
  list(JOIN functions "\n" functions)
  message(FATAL_ERROR "Shared with other instruction sets:\n${functions}")
endif()
