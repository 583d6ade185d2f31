cmake_minimum_required(VERSION 3.22)
project(hostmoe VERSION 0.9.0 DESCRIPTION "CPU backend for the routed experts of MoE models" LANGUAGES CXX)

option(HOSTMOE_BUILD_TESTS "Build the tests, if GoogleTest is found" ${PROJECT_IS_TOP_LEVEL})
option(HOSTMOE_BUILD_PYTHON "Build the Python package, in python/ of the build folder" OFF)
set(HOSTMOE_LLAMA_CPP_DIR "" CACHE PATH "A source tree of llama.cpp, for the tests")
option(HOSTMOE_MANYLINUX "Build for old systems, with the toolchain that scripts/wheel installs" OFF)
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
if(HOSTMOE_MANYLINUX)
  include(cmake/Manylinux.cmake)
endif()

add_subdirectory(kernels) # It comes first because it takes longest to compile.
add_subdirectory(topology)
add_subdirectory(settings)
add_subdirectory(sources)
add_subdirectory(io)
add_subdirectory(checkpoint)
add_subdirectory(cpu_backend)
add_subdirectory(c_api)

# All that is installed uses this one library, so that the kernels are shipped and loaded once.
get_property(components GLOBAL PROPERTY HOSTMOE_COMPONENTS)
add_library(hostmoe SHARED)
add_library(hostmoe::hostmoe ALIAS hostmoe)
target_link_libraries(hostmoe PRIVATE ${components})
target_compile_features(hostmoe PUBLIC cxx_std_20)
target_include_directories(hostmoe PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
configure_file(cmake/exports.map.in exports.map @ONLY)
# -Bsymbolic-functions makes the library's calls to itself direct, and keeps another copy from taking them over.
target_link_options(hostmoe PRIVATE LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map
                                    LINKER:-Bsymbolic-functions)
# The C interface only grows, so the soname does not follow the release.
set_target_properties(hostmoe PROPERTIES SOVERSION 0 LINK_DEPENDS ${PROJECT_BINARY_DIR}/exports.map)
if(NOT SKBUILD) # A wheel cannot hold links, and would get a copy for each.
  set_target_properties(hostmoe PROPERTIES VERSION ${PROJECT_VERSION})
endif()

# The command, the binding and the llama.cpp plug-in link this: the shared library, with the internal headers. They get
# the components' include folders and dependencies, but not their objects, which CMake gives only to direct users.
add_library(hostmoe_internal INTERFACE)
target_link_libraries(hostmoe_internal INTERFACE hostmoe ${components})
target_link_options(hostmoe_internal INTERFACE LINKER:--as-needed
                    LINKER:--disable-new-dtags) # Their own copy comes before any in LD_LIBRARY_PATH.

# Tests and timers link the same objects statically, so that they can wrap the functions that those call.
add_library(hostmoe_static STATIC)
target_link_libraries(hostmoe_static PUBLIC ${components})

add_subdirectory(fixtures)
if(SKBUILD)
  add_subdirectory(bench EXCLUDE_FROM_ALL)
else()
  add_subdirectory(bench)
  add_subdirectory(examples)
endif()
add_subdirectory(advice)
add_subdirectory(cli)
if(HOSTMOE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
add_subdirectory(integrations/llama)
include(cmake/Install.cmake)

# These lie side by side in the build folder too, so one search path serves both. CMake would otherwise pad the path
# with empty entries, which the loader takes for the current folder.
if(PROJECT_IS_TOP_LEVEL)
  set_target_properties(hostmoe hostmoe_cli hostmoe_ggml hostmoe_preload PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
endif()

if(HOSTMOE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
