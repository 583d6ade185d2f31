hostmoe_part(hostmoe_checkpoint checkpoint.cpp gguf.cpp gguf_experts.cpp gguf_parts.cpp gguf_tensors.cpp USES hostmoe_io)
