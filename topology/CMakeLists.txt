hostmoe_part(hostmoe_topology cpu_quota.cpp id_list.cpp pages.cpp placement.cpp selection.cpp topology.cpp
             USES hostmoe::hwloc)
