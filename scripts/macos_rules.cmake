# Zig's linker cannot read nanobind's list of the symbols that Python supplies.
set(CMAKE_CXX_CREATE_SHARED_MODULE
  "${ZIG} c++ -target aarch64-macos -shared -undefined dynamic_lookup -o <TARGET> <OBJECTS> <LINK_LIBRARIES>")
