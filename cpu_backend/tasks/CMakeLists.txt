hostmoe_component(hostmoe_tasks task.cpp task_runner.cpp task_shards.cpp USES hostmoe_runtime)
