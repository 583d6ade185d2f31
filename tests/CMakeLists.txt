# The folders here mirror those of the source. A program may take its files from several.

# scripts/test sets this, so that a suite whose dependency is missing fails instead of being left out.
option(HOSTMOE_REQUIRE_ALL_TESTS "Fail unless every test suite can be built" OFF)
set(HOSTMOE_PYTEST "" CACHE FILEPATH "The pytest of an environment with scripts/requirements.txt")
set(HOSTMOE_PYTORCH_PYTEST "" CACHE FILEPATH "The pytest of an environment with tests/pytorch-requirements.txt")

macro(leave_out what)
  if(HOSTMOE_REQUIRE_ALL_TESTS)
    message(FATAL_ERROR "Cannot build ${what}")
  endif()
  message(STATUS "Leaving out ${what}")
endmacro()

add_compile_options($<$<CONFIG:Release>:-O1>) # The tests take longer to compile than to run.

find_package(GTest)
if(NOT GTest_FOUND)
  leave_out("the tests: GoogleTest was not found")
  return()
endif()
include(GoogleTest)

# hostmoe_suite(<label> <source>... [ENVIRONMENT <setting>]) builds <label>_tests.
function(hostmoe_suite label)
  cmake_parse_arguments(PARSE_ARGV 1 suite "" ENVIRONMENT "")
  add_executable(${label}_tests ${suite_UNPARSED_ARGUMENTS})
  target_link_libraries(${label}_tests PRIVATE hostmoe_fixtures GTest::gtest_main)
  set(properties LABELS ${label} TIMEOUT 300)
  if(suite_ENVIRONMENT)
    list(APPEND properties ENVIRONMENT ${suite_ENVIRONMENT})
  endif()
  gtest_discover_tests(${label}_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES ${properties})
endfunction()

# hostmoe_pytest(<name> <file>... LABEL <label> [PYTORCH] [ENVIRONMENT <setting>...]) runs the files in one process.
# Those that need PyTorch exist only if its environment is named.
function(hostmoe_pytest name)
  cmake_parse_arguments(PARSE_ARGV 1 test PYTORCH LABEL ENVIRONMENT)
  set(pytest ${HOSTMOE_PYTEST})
  set(cost 10) # CTest starts the costliest first, so that no long test is left to run alone at the end.
  if(test_PYTORCH)
    set(pytest ${HOSTMOE_PYTORCH_PYTEST})
    set(cost 100)
    list(APPEND test_LABEL pytorch)
    list(APPEND test_ENVIRONMENT OMP_NUM_THREADS=1)
  endif()
  if(NOT pytest)
    return()
  endif()
  add_test(NAME ${name} COMMAND ${pytest} -q -p no:cacheprovider ${test_UNPARSED_ARGUMENTS}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES LABELS "${test_LABEL}" COST ${cost}
                                          ENVIRONMENT "HOSTMOE=$<TARGET_FILE:hostmoe_cli>;${test_ENVIRONMENT}")
endfunction()

hostmoe_suite(unit
  kernels/dispatch_test.cpp kernels/elementwise_test.cpp kernels/kernel_test.cpp
  c_api/c_api_test.cpp
  checkpoint/checkpoint_test.cpp checkpoint/encodings_test.cpp checkpoint/fuzz/mutation_test.cpp
  checkpoint/fuzz/readers.cpp checkpoint/mapped_files_test.cpp
  cpu_backend/accuracy_test.cpp cpu_backend/error_test.cpp cpu_backend/layer_test.cpp cpu_backend/matrices_test.cpp
  cpu_backend/moe/automatic_layout_test.cpp cpu_backend/moe/layout_plan_test.cpp
  cpu_backend/moe/schedule_test.cpp cpu_backend/moe/store_test.cpp cpu_backend/moe/write_experts_test.cpp)

# Only the build for AddressSanitizer compiles it. The others know the target, so that clang-tidy does.
add_library(plain_target OBJECT EXCLUDE_FROM_ALL kernels/plain_target.cpp)
target_include_directories(plain_target PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_options(plain_target PRIVATE ${HOSTMOE_KERNEL_FLAGS} -Wno-psabi) # Its wide vectors stay inside it.
if(HOSTMOE_SANITIZE MATCHES address)
  target_link_libraries(unit_tests PRIVATE plain_target)
  target_compile_definitions(unit_tests PRIVATE HOSTMOE_PLAIN_TABLES)
endif()

hostmoe_suite(runtime
  bench/thread_sweep_test.cpp settings/environment_test.cpp settings/layer_options_test.cpp
  topology/container_test.cpp topology/placement_test.cpp
  cpu_backend/crew_test.cpp cpu_backend/lifetime_test.cpp cpu_backend/runtime/job_test.cpp cpu_backend/runtime/wait_test.cpp
  cpu_backend/runtime/worker_test.cpp
  cpu_backend/moe/residency_test.cpp cpu_backend/serving_test.cpp cpu_backend/tasks/task_queue_test.cpp
  cpu_backend/moe/governor_test.cpp cpu_backend/moe/look_ahead_test.cpp cpu_backend/watch_test.cpp)
target_link_libraries(runtime_tests PRIVATE hostmoe_bench nlohmann_json::nlohmann_json)

if(TARGET hostmoe::cuda_headers)
  add_subdirectory(cpu_backend/cuda)
elseif(HOSTMOE_CUDA)
  leave_out("the CUDA tests: the Toolkit's headers were not found")
endif()

# Only scripts/fuzz builds it.
add_executable(fuzzer EXCLUDE_FROM_ALL checkpoint/fuzz/fuzzer.cpp checkpoint/fuzz/readers.cpp)
target_link_libraries(fuzzer PRIVATE hostmoe_static)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)

# The rest replace malloc, limit the address space, inspect the binaries or load uninstrumented code.
if(HOSTMOE_SANITIZE)
  return()
endif()

hostmoe_suite(memory cpu_backend/host_program_test.cpp cpu_backend/memory_test.cpp cpu_backend/moe/pager_test.cpp
  cpu_backend/moe/source_files_test.cpp cpu_backend/moe/workspace_test.cpp)
target_link_libraries(memory_tests PRIVATE hostmoe_bench)
target_link_options(memory_tests PRIVATE -Wl,--wrap=fstat) # A test counts the checks of files.
find_library(HOSTMOE_LLVM_OPENMP NAMES libomp.so.5 omp)
if(HOSTMOE_LLVM_OPENMP)
  add_test(NAME pinning_with_llvm_openmp COMMAND runtime_tests --gtest_filter=Pinning.*)
  set_tests_properties(pinning_with_llvm_openmp PROPERTIES LABELS runtime ENVIRONMENT LD_PRELOAD=${HOSTMOE_LLVM_OPENMP})
else()
  leave_out("the test with LLVM's OpenMP: libomp was not found")
endif()
add_subdirectory(cpu_backend/runtime/model)
add_subdirectory(c_api)

# scripts/test-numa runs it.
add_executable(numa_tests topology/numa_test.cpp)
target_link_libraries(numa_tests PRIVATE hostmoe_fixtures GTest::gtest_main)

find_package(ggml QUIET)
if(ggml_FOUND)
  hostmoe_suite(ggml kernels/ggml_test.cpp)
  target_link_libraries(ggml_tests PRIVATE ggml::ggml)
else()
  leave_out("the comparison with ggml: it was not found")
endif()

if(NOT HOSTMOE_PYTEST)
  leave_out("the tests in Python: HOSTMOE_PYTEST is not set")
endif()
set(command_helpers PYTHONPATH=${CMAKE_CURRENT_SOURCE_DIR}/cli)
hostmoe_pytest(cli cli/cli_test.py LABEL cli)
hostmoe_pytest(exec cli/exec_test.py LABEL cli)
hostmoe_pytest(docs docs_test.py LABEL cli)
hostmoe_pytest(settings_table settings/table_test.py LABEL cli)
hostmoe_pytest(families checkpoint/families_test.py LABEL cli ENVIRONMENT ${command_helpers})
if(HOSTMOE_LLAMA_CPP_DIR)
  hostmoe_pytest(architectures checkpoint/architectures_test.py LABEL cli
                 ENVIRONMENT ${command_helpers} LLAMA_SOURCE=${HOSTMOE_LLAMA_CPP_DIR})
endif()
hostmoe_pytest(hub checkpoint/hub_test.py LABEL cli ENVIRONMENT ${command_helpers})
set(HOSTMOE_HOST_ENVIRONMENTS "" CACHE PATH "The folder with the environments vllm and sglang")
if(HOSTMOE_HOST_ENVIRONMENTS)
  hostmoe_pytest(host_families checkpoint/hosts_test.py LABEL cli
                 ENVIRONMENT ${command_helpers} HOST_ENVIRONMENTS=${HOSTMOE_HOST_ENVIRONMENTS})
endif()
hostmoe_pytest(waiting bench/waiting_test.py LABEL cli ENVIRONMENT ${command_helpers})
if(TARGET ggml_engine)
  hostmoe_pytest(compare bench/compare_test.py LABEL cli
                 ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR} ENGINES=${PROJECT_BINARY_DIR})
endif()

add_executable(decode_weights checkpoint/owners/decode_weights.cpp)
target_link_libraries(decode_weights PRIVATE hostmoe_static)
hostmoe_pytest(owners checkpoint/owners LABEL cli PYTORCH ENVIRONMENT HOSTMOE_DECODE=$<TARGET_FILE:decode_weights>)

if(ggml_FOUND AND HOSTMOE_LLAMA_CPP_DIR)
  add_subdirectory(integrations/llama)
else()
  leave_out("the tests of the llama.cpp plug-in: they need ggml and its source")
endif()

if(TARGET hostmoe_python AND TARGET simulated_driver)
  add_subdirectory(python)
  hostmoe_pytest(plan cli/plan_test.py LABEL cli ENVIRONMENT SIMULATED_DRIVER=$<TARGET_FILE:simulated_driver>)
  if(TARGET ggml_engine)
    set(engines LABEL cli ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR} ENGINES=${PROJECT_BINARY_DIR})
    hostmoe_pytest(interfaces bench/interfaces_test.py -k "not transformers" ${engines})
    if(HOSTMOE_PYTORCH_PYTEST)
      hostmoe_pytest(interfaces_transformers bench/interfaces_test.py -k transformers ${engines})
    endif()
  endif()
else()
  leave_out("the tests of the Python package: they need it, and the CUDA tests")
endif()

get_property(isas GLOBAL PROPERTY HOSTMOE_ISAS)
foreach(isa IN LISTS isas)
  add_test(NAME isa_containment_${isa} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/kernels/isa_containment_test.sh
                                               $<TARGET_OBJECTS:hostmoe_target_${isa}>)
endforeach()
find_program(HOSTMOE_CLANG clang++)
add_test(NAME old_standards COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/cmake/old_standards_test.sh ${PROJECT_SOURCE_DIR}/include
                                    ${CMAKE_CXX_COMPILER} $<$<BOOL:${HOSTMOE_CLANG}>:${HOSTMOE_CLANG}> COMMAND_EXPAND_LISTS)
add_test(NAME package COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/cmake/package_test.sh ${PROJECT_SOURCE_DIR}
                              ${PROJECT_BINARY_DIR})
