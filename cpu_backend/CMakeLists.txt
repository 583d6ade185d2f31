add_subdirectory(runtime)
add_subdirectory(moe)
add_subdirectory(cuda)
hostmoe_part(hostmoe_backend backend.cpp layer.cpp matrices.cpp task_queue.cpp USES hostmoe_cuda)
