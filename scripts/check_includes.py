#!/usr/bin/env python3
"""Checks that includes point one way between the folders, and that ISA headers stay where they belong."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

RUNTIME, TASKS, MOE, CUDA, GPU_TIER = (
    f"cpu_backend/{name}" for name in ("runtime", "tasks", "moe", "cuda", "gpu_tier")
)
PAGING, STORE, EXPORT = (f"{MOE}/{name}" for name in ("paging", "store", "export"))
SCHEDULE, AHEAD, CALL, LAYOUT = (f"{MOE}/{name}" for name in ("schedule", "ahead", "call", "layout"))

# Beside these, every folder may use itself, `base` and the public headers.
MAY_USE: dict[str, tuple[str, ...]] = {
    "include": (),
    "base": (),
    "topology": (),
    "settings": ("topology",),
    "kernels": ("settings",),
    "io": (),
    "sources": ("io", "kernels"),
    "checkpoint": ("io", "kernels", "sources"),
    RUNTIME: ("topology",),
    TASKS: (RUNTIME,),
    PAGING: ("io", "kernels", "sources", "topology"),
    STORE: (PAGING, RUNTIME, "kernels", "sources", "topology"),
    EXPORT: (STORE, RUNTIME, "kernels"),
    SCHEDULE: ("kernels", "topology"),
    AHEAD: (STORE, SCHEDULE, RUNTIME, "kernels", "sources", "topology"),
    CALL: (AHEAD, STORE, SCHEDULE, RUNTIME, "kernels", "topology"),
    LAYOUT: (CALL, STORE, RUNTIME, "kernels", "sources", "topology"),
    MOE: (
        *(LAYOUT, EXPORT, STORE, SCHEDULE, AHEAD, CALL),
        *(TASKS, RUNTIME, "kernels", "settings", "sources", "topology"),
    ),
    CUDA: (MOE, CALL, RUNTIME, "kernels"),
    GPU_TIER: (CUDA, MOE, CALL, EXPORT),
    "cpu_backend": (GPU_TIER, CUDA, MOE, LAYOUT, EXPORT, CALL, RUNTIME, "settings"),
    "fixtures": (CUDA, "kernels", "sources"),
    "bench": ("fixtures", MOE, STORE, SCHEDULE, CALL, RUNTIME, "kernels", "settings", "sources", "topology"),
    "advice": ("bench", "checkpoint", "cpu_backend", "fixtures", MOE, LAYOUT, STORE, "settings", "topology"),
    "cli": ("advice", "bench", "io", "kernels", "settings", "topology"),
    "examples": (),
    "c_api": (RUNTIME,),
    "integrations": ("cpu_backend", LAYOUT, RUNTIME, "settings", "topology"),
    "python": ("integrations", "settings", MOE, LAYOUT, STORE),
}

# What is compiled once for each instruction set.
PER_TARGET = ("kernels/simd/", "kernels/multiply/", "kernels/pack/", "kernels/elementwise/", "kernels/table.hpp")

# Headers that only these paths may include.
RESERVED: dict[str, tuple[str, ...]] = {
    r"\w*intrin\.h|arm_\w+\.h": ("kernels/simd/",),
    "|".join(f"{path}.*" for path in PER_TARGET): (*PER_TARGET, "kernels/targets/"),
    r"(oneapi/)?dnnl.*": ("kernels/onednn/",),
    r"cuda\w*\.h": ("cpu_backend/cuda/library.hpp", "examples/"),
    r"cpu_backend/cuda/library\.hpp": (
        "cpu_backend/cuda/library.cpp",
        "cpu_backend/cuda/driver.cpp",
        "fixtures/gpu.cpp",
    ),
    r"hwloc.*": ("topology/",),
    r"ggml.*": ("bench/compare/",),
}

# The public classes are built on the other folders of the library, so only these may see their headers.
PUBLIC_CLASSES = r"hostmoe/(backend|gpu_tier|layer|matrices|hostmoe)\.hpp"
USERS_OF_CLASSES = (
    *("include", "cpu_backend", "fixtures", "bench", "advice"),
    *("cli", "examples", "c_api", "integrations", "python"),
)


def folder_of(path: str) -> str | None:
    return max((folder for folder in [*MAY_USE, "tests"] if path.startswith(folder + "/")), key=len, default=None)


def violations(path: str, text: str) -> Iterator[str]:
    own = folder_of(path)
    assert own is not None
    for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE):
        if ".." in header or folder_of(header) not in (None, "base", own, *MAY_USE[own]):
            yield f"{path}: {own} may not include {header}"
        if re.fullmatch(PUBLIC_CLASSES, header) and own not in USERS_OF_CLASSES:
            yield f"{path}: {own} lies below the public classes, and may not include {header}"
        for pattern, users in RESERVED.items():
            if re.fullmatch(pattern, header) and not path.startswith(users):
                yield f"{path}: {header} is reserved for {', '.join(users)}"


def main() -> int:
    files = {
        file
        for folder in MAY_USE
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".h", ".hpp", ".c", ".cpp", ".cu")
    }
    found = [line for file in sorted(files) for line in violations(str(file.relative_to(ROOT)), file.read_text())]
    print("\n".join(found) or f"includes: {len(files)} files point the right way")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
