hostmoe_part(hostmoe_topology cgroup.cpp cpu_quota.cpp free_memory.cpp id_list.cpp pages.cpp placement.cpp selection.cpp topology.cpp
             USES hostmoe::hwloc)
