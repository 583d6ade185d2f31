# Also a project of its own, built against an installed hostmoe.
if(NOT TARGET hostmoe::hostmoe)
  cmake_minimum_required(VERSION 3.22)
  project(hostmoe_examples LANGUAGES CXX)
  find_package(hostmoe REQUIRED)
endif()

add_executable(one_layer one_layer.cpp)
target_link_libraries(one_layer PRIVATE hostmoe::hostmoe)
