hostmoe_component(hostmoe_topology cgroup.cpp cpu_quota.cpp free_memory.cpp id_list.cpp pages.cpp paging.cpp placement.cpp selection.cpp
                  shares.cpp topology.cpp USES hostmoe::hwloc)
