add_library(hostmoe_bench STATIC
  layer/ceilings.cpp layer/cold_bench.cpp layer/disk.cpp
  layer/gap_bench.cpp layer/layer_bench.cpp layer/load_bench.cpp layer/phase_bench.cpp
  runtime/futex_counter.cpp runtime/queue_bench.cpp runtime/rival_pools.cpp runtime/threads.cpp runtime/wait_bench.cpp)
target_link_libraries(hostmoe_bench PUBLIC hostmoe_fixtures)
if(TARGET hostmoe::cuda_headers)
  target_sources(hostmoe_bench PRIVATE cuda/handoff_bench.cpp)
else()
  target_sources(hostmoe_bench PRIVATE cuda/no_handoff_bench.cpp)
endif()

find_package(OpenMP QUIET COMPONENTS CXX)
if(OpenMP_CXX_FOUND AND NOT HOSTMOE_SANITIZE)
  target_link_libraries(hostmoe_bench PRIVATE OpenMP::OpenMP_CXX)
else()
  message(STATUS "Building the comparison of waits without OpenMP")
endif()

add_executable(time_cuts EXCLUDE_FROM_ALL layer/time_cuts.cpp)
target_link_libraries(time_cuts PRIVATE hostmoe_fixtures)

add_executable(time_serving EXCLUDE_FROM_ALL layer/time_serving.cpp)
target_link_libraries(time_serving PRIVATE hostmoe_bench)

add_subdirectory(compare)
add_subdirectory(interfaces)
add_subdirectory(lines)
