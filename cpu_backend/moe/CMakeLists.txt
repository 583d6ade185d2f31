hostmoe_part(hostmoe_moe engine.cpp expert_map.cpp forward_job.cpp holding.cpp load_job.cpp packed_layer.cpp
             products.cpp routing_plan.cpp unpack.cpp validate.cpp workspace.cpp USES hostmoe_kernels hostmoe_runtime)
