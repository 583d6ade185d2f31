include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/hostmoe)
if(SKBUILD)
  # A wheel cannot hold the link that -lhostmoe looks for, so a linker script stands in for it.
  install(TARGETS hostmoe EXPORT hostmoe LIBRARY NAMELINK_SKIP)
  file(GENERATE OUTPUT for_wheel/libhostmoe.so CONTENT "INPUT($<TARGET_SONAME_FILE_NAME:hostmoe>)\n")
  install(FILES ${PROJECT_BINARY_DIR}/for_wheel/libhostmoe.so TYPE LIB)
else()
  install(TARGETS hostmoe EXPORT hostmoe)
endif()
install(TARGETS hostmoe_cli)
install(DIRECTORY include/hostmoe TYPE INCLUDE)
install(EXPORT hostmoe NAMESPACE hostmoe:: FILE hostmoeConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(hostmoeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/hostmoeConfigVersion.cmake DESTINATION ${package_folder})

# Its paths are relative to itself, so that it holds under any prefix.
file(RELATIVE_PATH pc_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
string(REGEX REPLACE "/$" "" pc_prefix ${pc_prefix})
file(RELATIVE_PATH pc_libdir ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH pc_includedir ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/hostmoe.pc.in hostmoe.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/hostmoe.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
