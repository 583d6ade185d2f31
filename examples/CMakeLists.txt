# Also a project of its own, built against an installed hostmoe.
if(NOT TARGET hostmoe::hostmoe)
  cmake_minimum_required(VERSION 3.22)
  project(hostmoe_examples LANGUAGES CXX)
  find_package(hostmoe REQUIRED)
endif()

add_executable(one_layer one_layer.cpp)
target_link_libraries(one_layer PRIVATE hostmoe::hostmoe)

# nvcc is run directly, so that a build without it, or with a compiler that it does not accept, needs no other set-up.
option(HOSTMOE_BUILD_CUDA_EXAMPLE "Build hybrid_decode with nvcc" OFF)
if(HOSTMOE_BUILD_CUDA_EXAMPLE)
  find_program(HOSTMOE_NVCC nvcc HINTS ${HOSTMOE_CUDA_INCLUDE_DIR}/../bin REQUIRED)
  set(library_folder $<TARGET_FILE_DIR:hostmoe::hostmoe>)
  add_custom_command(
    OUTPUT ${CMAKE_BINARY_DIR}/hybrid_decode
    COMMAND ${HOSTMOE_NVCC} -std=c++20 -O2 --Werror all-warnings ${CMAKE_CURRENT_SOURCE_DIR}/hybrid_decode.cu
            "-I$<JOIN:$<TARGET_PROPERTY:hostmoe::hostmoe,INTERFACE_INCLUDE_DIRECTORIES>,;-I>"
            -L${library_folder} -lhostmoe -Xlinker -rpath=${library_folder} -o ${CMAKE_BINARY_DIR}/hybrid_decode
    DEPENDS hybrid_decode.cu hostmoe::hostmoe
    COMMAND_EXPAND_LISTS VERBATIM)
  add_custom_target(hybrid_decode_example ALL DEPENDS ${CMAKE_BINARY_DIR}/hybrid_decode)
endif()
