"""Times llama.cpp with and without the plug-in."""
