hostmoe_component(hostmoe_runtime crew.cpp fork_guard.cpp idle_workers.cpp job_queue.cpp stand_in.cpp tile_shares.cpp
                  trace.cpp worker.cpp worker_pool.cpp USES hostmoe_topology nlohmann_json::nlohmann_json)
