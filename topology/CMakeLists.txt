hostmoe_part(hostmoe_topology pages.cpp placement.cpp topology.cpp USES hostmoe::hwloc)
