set(settings PYTHONPATH=${PROJECT_BINARY_DIR}/python SIMULATED_DRIVER=$<TARGET_FILE:simulated_driver>)
hostmoe_pytest(python_package binding_test.py exit_test.py process_test.py stubs_test.py
               LABEL python ENVIRONMENT ${settings})

# Importing PyTorch is slow, so files share a process. Those that load the simulated driver must have their own.
hostmoe_pytest(python_pytorch pytorch_test.py distributed_test.py LABEL python PYTORCH ENVIRONMENT ${settings})
hostmoe_pytest(python_streams stream_test.py sglang_test.py LABEL python PYTORCH ENVIRONMENT ${settings})
hostmoe_pytest(python_transformers transformers_test.py families_test.py LABEL python PYTORCH ENVIRONMENT ${settings})
