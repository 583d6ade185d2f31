find_package(Threads REQUIRED)
if(HOSTMOE_MANYLINUX)
  # A compiled {fmt} would need a newer C++ runtime than old systems have.
  find_path(fmt_INCLUDE_DIR fmt/format.h REQUIRED)
  add_library(fmt::fmt INTERFACE IMPORTED)
  target_include_directories(fmt::fmt INTERFACE ${fmt_INCLUDE_DIR})
  target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)
else()
  find_package(fmt REQUIRED)
endif()
find_package(nlohmann_json 3 REQUIRED)
find_package(CLI11 2 REQUIRED)

# hwloc has no CMake package, and Debian's for oneDNN demands OpenCL, which we do not use.
function(hostmoe_find_library name header)
  find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
  find_library(${name}_LIBRARY ${name} REQUIRED)
  add_library(hostmoe::${name} UNKNOWN IMPORTED)
  set_target_properties(hostmoe::${name} PROPERTIES IMPORTED_LOCATION ${${name}_LIBRARY}
                                                    INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
endfunction()
hostmoe_find_library(hwloc hwloc.h)
hostmoe_find_library(dnnl dnnl.hpp)

# Our thread limit must reach the OpenMP runtime that oneDNN was linked to, which need not be our compiler's. With
# Clang's libomp beside oneDNN's libgomp, that would depend on the order in which the host loads them.
file(STRINGS ${dnnl_LIBRARY} openmp_runtime REGEX "^lib[gi]?omp5?\\.so[.0-9]*$" LIMIT_COUNT 1)
if(openmp_runtime)
  get_filename_component(dnnl_folder ${dnnl_LIBRARY} DIRECTORY)
  find_library(HOSTMOE_OPENMP_LIBRARY ${openmp_runtime} HINTS ${dnnl_folder} REQUIRED)
  target_link_libraries(hostmoe::dnnl INTERFACE ${HOSTMOE_OPENMP_LIBRARY})
endif()

# Only the Toolkit's headers are used: the driver is opened at run time.
option(HOSTMOE_CUDA "Build the hand-off to CUDA streams, if the CUDA Toolkit is found" ON)
if(HOSTMOE_CUDA)
  find_path(HOSTMOE_CUDA_INCLUDE_DIR cudaTypedefs.h HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH
            PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES include nvidia/cu13/include)
endif()
if(HOSTMOE_CUDA AND HOSTMOE_CUDA_INCLUDE_DIR)
  file(STRINGS ${HOSTMOE_CUDA_INCLUDE_DIR}/cuda.h cuda_12_or_later REGEX "define CUDA_VERSION (1[2-9]|[2-9][0-9])[0-9][0-9][0-9]$")
endif()
if(cuda_12_or_later)
  add_library(hostmoe::cuda_headers INTERFACE IMPORTED)
  target_include_directories(hostmoe::cuda_headers INTERFACE ${HOSTMOE_CUDA_INCLUDE_DIR})
  target_link_libraries(hostmoe::cuda_headers INTERFACE ${CMAKE_DL_LIBS})
else()
  message(STATUS "Building without CUDA streams: they need the headers of CUDA 12 or later")
endif()
