hostmoe_component(hostmoe_gpu_tier cache.cpp cache_policy.cpp frame.cpp plan.cpp rate_probe.cpp uploader.cpp waves.cpp
                  USES hostmoe_cuda)
