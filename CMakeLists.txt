cmake_minimum_required(VERSION 3.22)
project(hostmoe VERSION 0.4.0 DESCRIPTION "CPU backend for the routed experts of MoE models" LANGUAGES CXX)

option(HOSTMOE_BUILD_TESTS "Build the tests, if GoogleTest is found" ${PROJECT_IS_TOP_LEVEL})
option(HOSTMOE_BUILD_PYTHON "Build the Python package, in python/ of the build folder" OFF)
set(HOSTMOE_LLAMA_CPP_DIR "" CACHE PATH "A source tree of llama.cpp, for which to build the plug-in")
option(HOSTMOE_WERROR "Treat compiler warnings as errors" OFF)
set(HOSTMOE_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

if(HOSTMOE_BUILD_TESTS)
  enable_language(C) # One test is a C program.
endif()

include(GNUInstallDirs)
include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(kernels) # It comes first because it takes longest to compile.
add_subdirectory(topology)
add_subdirectory(settings)
add_subdirectory(sources)
add_subdirectory(io)
add_subdirectory(checkpoint)
add_subdirectory(cpu_backend)
add_subdirectory(c_api)

# Users get the shared library, which exports the public headers alone. The command, the benchmarks and the tests link
# the same objects statically.
get_property(components GLOBAL PROPERTY HOSTMOE_COMPONENTS)
add_library(hostmoe SHARED)
add_library(hostmoe::hostmoe ALIAS hostmoe)
target_link_libraries(hostmoe PRIVATE ${components})
target_compile_features(hostmoe PUBLIC cxx_std_20)
target_include_directories(hostmoe PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(hostmoe PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
# The C interface only grows, so the soname does not follow the release.
set_target_properties(hostmoe PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                                         LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)

add_library(hostmoe_static STATIC)
target_link_libraries(hostmoe_static PUBLIC ${components})

add_subdirectory(fixtures)
add_subdirectory(bench)
add_subdirectory(cli)
if(HOSTMOE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
add_subdirectory(integrations/llama)
if(NOT SKBUILD)
  add_subdirectory(examples)
  include(cmake/Install.cmake)
endif()

if(HOSTMOE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
