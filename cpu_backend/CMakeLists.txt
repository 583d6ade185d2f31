add_subdirectory(runtime)
add_subdirectory(tasks)
add_subdirectory(moe)
add_subdirectory(cuda)
hostmoe_component(hostmoe_backend backend.cpp crew.cpp future.cpp layer.cpp leased_file.cpp matrices.cpp task_queue.cpp
                  watch.cpp USES hostmoe_cuda nlohmann_json::nlohmann_json)
