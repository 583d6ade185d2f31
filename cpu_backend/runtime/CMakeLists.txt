hostmoe_component(hostmoe_runtime background.cpp callers.cpp fork_guard.cpp idle_workers.cpp job_queue.cpp tile_shares.cpp
                  trace.cpp worker_pool.cpp USES hostmoe_topology)
