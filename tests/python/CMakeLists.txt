set(settings PYTHONPATH=${PROJECT_BINARY_DIR}/python SIMULATED_DRIVER=$<TARGET_FILE:simulated_driver>)
hostmoe_pytest(python_package binding_test.py exit_test.py process_test.py serving_test.py stubs_test.py
               LABEL python ENVIRONMENT ${settings})

# Importing PyTorch is slow, so files share a process. Those that load the simulated driver must have their own.
hostmoe_pytest(python_pytorch pytorch_test.py distributed_test.py drafts_test.py LABEL python PYTORCH
               ENVIRONMENT ${settings})
hostmoe_pytest(python_streams stream_test.py sglang_test.py LABEL python PYTORCH ENVIRONMENT ${settings})
hostmoe_pytest(python_transformers transformers_test.py families_test.py LABEL python PYTORCH ENVIRONMENT ${settings})

# A serving runtime pins its own PyTorch, so each has an environment to itself.
set(HOSTMOE_RUNTIME "" CACHE STRING "The serving runtime to test with: sglang or vllm")
set(HOSTMOE_RUNTIME_PYTEST "" CACHE FILEPATH "The pytest of an environment that has it")
if(HOSTMOE_RUNTIME)
  set(pytest ${HOSTMOE_RUNTIME_PYTEST} -q -s -p no:cacheprovider)
  set(folder ${PROJECT_SOURCE_DIR}/tests/integrations/${HOSTMOE_RUNTIME})
  add_test(NAME ${HOSTMOE_RUNTIME}_ci COMMAND ${pytest} ci_test.py WORKING_DIRECTORY ${folder})
  add_test(NAME ${HOSTMOE_RUNTIME}_rest COMMAND ${pytest} --ignore ci_test.py WORKING_DIRECTORY ${folder})
  set_tests_properties(${HOSTMOE_RUNTIME}_ci ${HOSTMOE_RUNTIME}_rest
                       PROPERTIES LABELS ${HOSTMOE_RUNTIME} RUN_SERIAL ON TIMEOUT 3600 ENVIRONMENT "${settings}")
endif()
