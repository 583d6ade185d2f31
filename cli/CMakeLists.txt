add_executable(hostmoe_cli bench.cpp bench_reports.cpp exec.cpp info.cpp inspect.cpp main.cpp options.cpp
                           plan.cpp plan_report.cpp preloading.cpp progress.cpp run.cpp tools.cpp)
target_link_libraries(hostmoe_cli PRIVATE hostmoe_advice CLI11::CLI11 ${CMAKE_DL_LIBS})
target_compile_options(hostmoe_cli PRIVATE $<$<CONFIG:Release>:-O1>) # nothing here is hot, and CLI11 compiles slowly
target_compile_definitions(hostmoe_cli PRIVATE HOSTMOE_VERSION="${PROJECT_VERSION}")
file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(hostmoe_cli PROPERTIES OUTPUT_NAME hostmoe HOSTMOE_SHARED ON)
set_property(TARGET hostmoe_cli APPEND PROPERTY INSTALL_RPATH $ORIGIN/${libraries})

# The command finds its scripts beside the library, in the build folder too.
foreach(script compare.py profile_idle.py)
  configure_file(tools/${script} ${PROJECT_BINARY_DIR}/hostmoe-tools/${script} COPYONLY)
  install(FILES tools/${script} DESTINATION ${CMAKE_INSTALL_LIBDIR}/hostmoe-tools)
endforeach()
