add_library(hostmoe_bench STATIC bandwidth.cpp layer_bench.cpp reference.cpp synthetic.cpp)
target_link_libraries(hostmoe_bench PUBLIC hostmoe_static)
