"""The cores that every contestant gets."""

import os
from pathlib import Path

CPUS = Path("/sys/devices/system/cpu")


def first_node_cores() -> list[int]:
    """One allowed CPU of each core. Peers place their memory on several nodes badly or not at all, so all get one."""
    allowed = sorted(os.sched_getaffinity(0))
    nodes = {cpu: sorted(path.name for path in (CPUS / f"cpu{cpu}").glob("node*")) for cpu in allowed}
    cores: dict[str, int] = {}
    for cpu in allowed:
        if nodes[cpu] == nodes[allowed[0]]:
            cores.setdefault((CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text(), cpu)
    return list(cores.values())


def cache_bytes(cpus: list[int]) -> int:
    """Of the L3 caches that they use."""
    caches = [path for cpu in cpus if (path := CPUS / f"cpu{cpu}/cache/index3").exists()]
    sizes = {(path / "shared_cpu_list").read_text(): (path / "size").read_text() for path in caches}
    return sum(1024 * int(size.strip().rstrip("K")) for size in sizes.values())


def available_bytes() -> int:
    line = next(line for line in Path("/proc/meminfo").read_text().splitlines() if line.startswith("MemAvailable"))
    return 1024 * int(line.split()[1])
