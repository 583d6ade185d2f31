add_subdirectory(runtime)
add_subdirectory(moe)
hostmoe_part(hostmoe_backend backend.cpp layer.cpp USES hostmoe_moe)
