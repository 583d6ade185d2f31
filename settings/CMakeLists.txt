hostmoe_component(hostmoe_settings environment.cpp fill_in.cpp USES hostmoe_topology)
