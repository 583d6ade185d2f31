"""The plug-in that vLLM loads when HOSTMOE_VLLM=1 is set. It has no interface of its own."""
