hostmoe_component(hostmoe_runtime callers.cpp fork_guard.cpp idle_workers.cpp job_queue.cpp tile_shares.cpp
                  worker_pool.cpp USES hostmoe_topology)
