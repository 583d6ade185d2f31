hostmoe_part(hostmoe_runtime task_queue.cpp worker_pool.cpp USES hostmoe_topology Threads::Threads)
