hostmoe_part(hostmoe_checkpoint checkpoint.cpp gguf.cpp gguf_experts.cpp USES hostmoe_io)
