hostmoe_component(hostmoe_sources expert_map.cpp nan_check.cpp source.cpp USES hostmoe_kernels)
