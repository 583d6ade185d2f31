# The runtimes under test find their plug-ins through a distribution's metadata, which only pip would write.
find_package(Python REQUIRED COMPONENTS Interpreter)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/pyproject.toml write_metadata.py)
execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/write_metadata.py ${PROJECT_BINARY_DIR}/python
                        ${PROJECT_VERSION} COMMAND_ERROR_IS_FATAL ANY)

set(settings PYTHONPATH=${PROJECT_BINARY_DIR}/python SIMULATED_DRIVER=$<TARGET_FILE:simulated_driver>)
hostmoe_pytest(python_package binding_test.py exit_test.py headers_test.py process_test.py repr_test.py runtimes_test.py
               serving_test.py settings_test.py stubs_test.py watch_test.py LABEL python ENVIRONMENT ${settings})

# Importing PyTorch is slow, so files share a process. Those that load the simulated driver must have their own.
hostmoe_pytest(python_pytorch pytorch_test.py distributed_test.py drafts_test.py LABEL python PYTORCH
               ENVIRONMENT ${settings})
hostmoe_pytest(python_streams stream_test.py sglang_test.py LABEL python PYTORCH ENVIRONMENT ${settings})
hostmoe_pytest(python_transformers transformers_test.py families_test.py look_ahead_test.py LABEL python PYTORCH
               ENVIRONMENT ${settings})
hostmoe_pytest(transformers_gpu_tier gpu_tier_test.py LABEL gpu_tier PYTORCH ENVIRONMENT ${settings})
option(HOSTMOE_TEST_GRANITE "Also test the GPU tier with Granite in transformers, which downloads 3 GB" OFF)
if(HOSTMOE_TEST_GRANITE)
  hostmoe_pytest(transformers_gpu_granite gpu_tier_granite_test.py -s LABEL gpu_tier PYTORCH ENVIRONMENT ${settings})
endif()

# A serving runtime pins its own PyTorch, so each has an environment to itself.
foreach(runtime vllm sglang)
  string(TOUPPER HOSTMOE_${runtime}_PYTEST option)
  set(${option} "" CACHE FILEPATH "The pytest of an environment that has ${runtime}")
  if(NOT ${option})
    continue()
  endif()
  set(pytest ${${option}} -q -s -p no:cacheprovider)
  set(folder ${PROJECT_SOURCE_DIR}/tests/integrations/${runtime})
  add_test(NAME ${runtime}_ci COMMAND ${pytest} ci_test.py WORKING_DIRECTORY ${folder})
  add_test(NAME ${runtime}_rest COMMAND ${pytest} --ignore ci_test.py --ignore-glob gpu_tier_*
           WORKING_DIRECTORY ${folder})
  add_test(NAME ${runtime}_gpu_kernels COMMAND ${pytest} gpu_tier_test.py WORKING_DIRECTORY ${folder})
  add_test(NAME ${runtime}_gpu_models COMMAND ${pytest} gpu_tier_models_test.py WORKING_DIRECTORY ${folder})
  set_tests_properties(${runtime}_ci ${runtime}_rest PROPERTIES LABELS ${runtime} RUN_SERIAL ON)
  set_tests_properties(${runtime}_gpu_kernels ${runtime}_gpu_models PROPERTIES LABELS gpu_tier)
  set_tests_properties(${runtime}_ci ${runtime}_rest ${runtime}_gpu_kernels ${runtime}_gpu_models
                       PROPERTIES TIMEOUT 3600 ENVIRONMENT "${settings};HOSTMOE=$<TARGET_FILE:hostmoe_cli>")
endforeach()
