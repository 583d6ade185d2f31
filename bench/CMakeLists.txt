add_library(hostmoe_bench STATIC bandwidth.cpp estimate.cpp futex_counter.cpp layer_bench.cpp load_bench.cpp
            phase_bench.cpp queue_bench.cpp reference.cpp rival_teams.cpp synthetic.cpp threads.cpp wait_bench.cpp)
target_link_libraries(hostmoe_bench PUBLIC hostmoe_static)
if(TARGET hostmoe::cuda_headers)
  target_sources(hostmoe_bench PRIVATE gpu.cpp handoff_bench.cpp)
else()
  target_sources(hostmoe_bench PRIVATE no_handoff_bench.cpp)
endif()

find_package(OpenMP QUIET COMPONENTS CXX)
if(OpenMP_CXX_FOUND AND NOT HOSTMOE_SANITIZE)
  target_link_libraries(hostmoe_bench PRIVATE OpenMP::OpenMP_CXX)
else()
  message(STATUS "Building the comparison of waits without OpenMP")
endif()

add_subdirectory(compare)
