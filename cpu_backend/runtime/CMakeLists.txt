hostmoe_part(hostmoe_runtime fork_guard.cpp idle_workers.cpp job_queue.cpp pool_jobs.cpp pool_tasks.cpp task.cpp
             task_shards.cpp tile_shares.cpp worker_pool.cpp USES hostmoe_topology Threads::Threads)
