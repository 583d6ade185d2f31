include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/hostmoe)
install(TARGETS hostmoe EXPORT hostmoe)
install(TARGETS hostmoe_cli)
install(DIRECTORY include/hostmoe TYPE INCLUDE)
install(EXPORT hostmoe NAMESPACE hostmoe:: FILE hostmoeConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(hostmoeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/hostmoeConfigVersion.cmake DESTINATION ${package_folder})
