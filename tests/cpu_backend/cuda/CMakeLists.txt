set(simulated_folder ${PROJECT_BINARY_DIR}/simulated-driver)
add_library(simulated_driver SHARED simulator/api.cpp simulator/kernel.cpp simulator/streams.cpp)
target_include_directories(simulated_driver PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(simulated_driver PRIVATE hostmoe::cuda_headers Threads::Threads)
set_target_properties(simulated_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
                                                  LIBRARY_OUTPUT_DIRECTORY ${simulated_folder})

# CTest runs it on the simulated driver. Run by hand, build/cuda_tests uses the real one.
hostmoe_suite(cuda basic_test.cpp devices_test.cpp failure_test.cpp graphs_test.cpp owner_test.cpp stream_test.cpp
              ENVIRONMENT LD_LIBRARY_PATH=${simulated_folder})
add_dependencies(cuda_tests simulated_driver)
hostmoe_suite(gpu_tier ../gpu_tier/ordering_test.cpp ../gpu_tier/plan_test.cpp
              ENVIRONMENT LD_LIBRARY_PATH=${simulated_folder})
target_link_libraries(gpu_tier_tests PRIVATE nlohmann_json::nlohmann_json)
add_dependencies(gpu_tier_tests simulated_driver)

if(HOSTMOE_SANITIZE)
  return()
endif()

add_executable(time_beside_graphs EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/cuda/time_beside_graphs.cpp)
target_link_libraries(time_beside_graphs PRIVATE hostmoe_fixtures)

hostmoe_pytest(bundle_check bundle_check_test.py LABEL cuda)

add_test(NAME bench_cuda_simulated COMMAND hostmoe_cli bench --cuda --seconds 0 --json)
set_tests_properties(bench_cuda_simulated PROPERTIES LABELS cuda ENVIRONMENT LD_LIBRARY_PATH=${simulated_folder}
                                                     PASS_REGULAR_EXPRESSION "memory_operations.*graph.*host_functions.*eager")

# The simulated driver interprets the copy kernel, but only the Toolkit can say that it is valid PTX.
find_program(HOSTMOE_PTXAS ptxas HINTS ${HOSTMOE_CUDA_INCLUDE_DIR}/../bin)
if(HOSTMOE_PTXAS)
  add_test(NAME copy_kernel_assembles COMMAND ${HOSTMOE_PTXAS} --gpu-name sm_80 --warning-as-error --output-file /dev/null
                                              ${PROJECT_SOURCE_DIR}/cpu_backend/cuda/copy.ptx)
  set_tests_properties(copy_kernel_assembles PROPERTIES LABELS cuda)
else()
  leave_out("the check of the copy kernel: ptxas was not found")
endif()
