# python_suite(<name> <file>...) is one process: importing PyTorch is slow, but it must not meet the simulated driver.
function(python_suite name)
  add_test(NAME python_${name} COMMAND ${HOSTMOE_OWNERS_PYTEST} -q -p no:cacheprovider ${ARGN}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(python_${name} PROPERTIES LABELS python COST 90 ENVIRONMENT
    "PYTHONPATH=${PROJECT_BINARY_DIR}/python;SIMULATED_DRIVER=$<TARGET_FILE:simulated_driver>;OMP_NUM_THREADS=1")
endfunction()

python_suite(package binding_test.py process_test.py distributed_test.py)
python_suite(streams stream_test.py sglang_test.py)
python_suite(transformers transformers_test.py families_test.py)
