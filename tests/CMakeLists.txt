# scripts/test sets this, so that a suite whose dependency is missing fails instead of being left out.
option(HOSTMOE_REQUIRE_ALL_TESTS "Fail unless every test suite can be built" OFF)
macro(leave_out what)
  if(HOSTMOE_REQUIRE_ALL_TESTS)
    message(FATAL_ERROR "Cannot build ${what}")
  endif()
  message(STATUS "Leaving out ${what}")
endmacro()

add_compile_options($<$<CONFIG:Release>:-O1>) # the tests take longer to compile than to run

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
  target_link_libraries(${label}_tests PRIVATE hostmoe_bench GTest::gtest_main)
  set(properties LABELS ${label} TIMEOUT 300)
  if(suite_ENVIRONMENT)
    list(APPEND properties ENVIRONMENT ${suite_ENVIRONMENT})
  endif()
  gtest_discover_tests(${label}_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES ${properties})
endfunction()

hostmoe_suite(unit accuracy_test.cpp c_api_test.cpp checkpoint_test.cpp dispatch_test.cpp elementwise_test.cpp
              layer_test.cpp load_test.cpp matrices_test.cpp plan_test.cpp tile_test.cpp
              fuzz/mutation_test.cpp fuzz/readers.cpp)
# Other builds only know the target, so that clang-tidy does.
add_library(plain_target OBJECT EXCLUDE_FROM_ALL plain_target.cpp)
target_include_directories(plain_target PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_options(plain_target PRIVATE ${HOSTMOE_TILE_FLAGS} -Wno-psabi) # its wide vectors stay inside it
if(HOSTMOE_SANITIZE MATCHES address)
  target_link_libraries(unit_tests PRIVATE plain_target)
  target_compile_definitions(unit_tests PRIVATE HOSTMOE_PLAIN_TABLES)
endif()
hostmoe_suite(runtime container_test.cpp job_test.cpp lifetime_test.cpp placement_test.cpp task_queue_test.cpp
              wait_test.cpp)

if(TARGET hostmoe::cuda_headers)
  add_subdirectory(cuda)
elseif(HOSTMOE_CUDA)
  leave_out("the CUDA tests: the Toolkit's headers were not found")
endif()

# For scripts/fuzz. Other builds only know the target, so that clang-tidy does.
add_executable(fuzzer EXCLUDE_FROM_ALL fuzz/fuzzer.cpp fuzz/readers.cpp)
target_link_libraries(fuzzer PRIVATE hostmoe_static)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)

# The rest replace malloc, inspect the binaries or load uninstrumented code.
if(HOSTMOE_SANITIZE)
  return()
endif()

hostmoe_suite(memory memory_test.cpp)
add_subdirectory(model)

# For scripts/test-numa.
add_executable(numa_tests numa_test.cpp)
target_link_libraries(numa_tests PRIVATE hostmoe_bench GTest::gtest_main)

find_package(ggml QUIET)
if(ggml_FOUND)
  hostmoe_suite(ggml ggml_test.cpp)
  target_link_libraries(ggml_tests PRIVATE ggml::ggml)
else()
  leave_out("the comparison with ggml: it was not found")
endif()

add_executable(decode_weights decode_weights.cpp)
target_link_libraries(decode_weights PRIVATE hostmoe_static)

find_program(HOSTMOE_PYTEST pytest PATHS ${PROJECT_SOURCE_DIR}/.deps/venv/bin NO_DEFAULT_PATH)
if(HOSTMOE_PYTEST)
  foreach(name cli families hub waiting)
    add_test(NAME ${name} COMMAND ${HOSTMOE_PYTEST} -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
  endforeach()
  set_tests_properties(cli families hub waiting PROPERTIES ENVIRONMENT HOSTMOE=$<TARGET_FILE:hostmoe_cli> LABELS cli)
  if(TARGET ggml_engine)
    add_test(NAME compare COMMAND ${HOSTMOE_PYTEST} -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/compare_test.py)
    set_tests_properties(compare PROPERTIES ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR};ENGINES=${PROJECT_BINARY_DIR}")
  endif()
else()
  leave_out("the tests of the command: scripts/test has not made their Python environment")
endif()

if(ggml_FOUND AND TARGET hostmoe_ggml)
  add_subdirectory(llama)
else()
  leave_out("the tests of the llama.cpp plug-in: they need it, and ggml")
endif()

find_program(HOSTMOE_OWNERS_PYTEST pytest PATHS ${PROJECT_SOURCE_DIR}/.deps/owners/bin NO_DEFAULT_PATH)
if(HOSTMOE_OWNERS_PYTEST)
  add_test(NAME owners COMMAND ${HOSTMOE_OWNERS_PYTEST} -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/owners)
  set_tests_properties(owners PROPERTIES COST 100 ENVIRONMENT
    "HOSTMOE=$<TARGET_FILE:hostmoe_cli>;HOSTMOE_DECODE=$<TARGET_FILE:decode_weights>;OMP_NUM_THREADS=1")
else()
  leave_out("the comparison with transformers: scripts/test has not made its Python environment")
endif()

if(TARGET hostmoe_python AND TARGET simulated_driver AND HOSTMOE_OWNERS_PYTEST)
  add_subdirectory(python)
else()
  leave_out("the tests of the Python package: they need it, the CUDA tests and the environment of scripts/test")
endif()

get_property(isas GLOBAL PROPERTY HOSTMOE_ISAS)
foreach(isa IN LISTS isas)
  add_test(NAME isa_containment_${isa} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/isa_containment_test.sh
                                               $<TARGET_OBJECTS:hostmoe_target_${isa}>)
endforeach()
add_test(NAME package COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package_test.sh ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})
