hostmoe_component(hostmoe_c_api functions.cpp structs.cpp)
target_compile_definitions(hostmoe_c_api PRIVATE HOSTMOE_VERSION="${PROJECT_VERSION}")
