# Installs the library, its headers and the files that find_package(attention_grid) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/attention_grid)
install(TARGETS attention_grid EXPORT attention_grid)
install(DIRECTORY include/attention_grid DESTINATION include)
install(EXPORT attention_grid NAMESPACE attention_grid:: FILE attention_grid-targets.cmake
  DESTINATION ${package_directory})
write_basic_package_version_file(attention_grid-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/attention_grid-config.cmake
  ${PROJECT_BINARY_DIR}/attention_grid-config-version.cmake DESTINATION ${package_directory})
