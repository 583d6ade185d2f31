add_subdirectory(runtime)
add_subdirectory(tasks)
add_subdirectory(moe)
add_subdirectory(cuda)
add_subdirectory(gpu_tier)
hostmoe_component(hostmoe_backend backend.cpp counter_reports.cpp crew.cpp future.cpp gpu_tier.cpp layer.cpp
                  leased_file.cpp matrices.cpp task_queue.cpp watch.cpp
                  USES hostmoe_gpu_tier nlohmann_json::nlohmann_json)
