#!/usr/bin/env python3
"""Checks that includes point one way between the folders, and that ISA headers stay where they belong."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Beside these, every folder may use itself and the public headers.
MAY_USE: dict[str, tuple[str, ...]] = {
    "include": (),
    "topology": (),
    "kernels": (),
    "io": (),
    "checkpoint": ("io", "kernels"),
    "cpu_backend/runtime": ("topology",),
    "cpu_backend/moe": ("cpu_backend/runtime", "kernels", "topology"),
    "cpu_backend/cuda": ("cpu_backend/moe", "cpu_backend/runtime"),
    "cpu_backend": ("cpu_backend/cuda", "cpu_backend/moe", "cpu_backend/runtime"),
    "bench": ("cpu_backend/moe", "cpu_backend/runtime", "kernels", "topology"),
    "cli": ("bench", "io", "topology"),
    "examples": (),
    "c_api": (),
    "integrations": (),
    "python": ("integrations",),
}

# Headers that only these paths may include.
RESERVED: dict[str, tuple[str, ...]] = {
    r"\w*intrin\.h|arm_\w+\.h": ("kernels/simd/",),
    r"kernels/(simd|tiles)/.*": ("kernels/simd/", "kernels/tiles/", "kernels/targets/"),
    r"(oneapi/)?dnnl.*": ("kernels/onednn/",),
    r"cuda\w*\.h": ("cpu_backend/cuda/driver.cpp", "bench/gpu.cpp", "examples/"),
    r"hwloc.*": ("topology/",),
    r"ggml.*": ("bench/compare/", "integrations/llama/ggml.hpp"),
}


def folder_of(path: str) -> str | None:
    return max((folder for folder in [*MAY_USE, "tests"] if path.startswith(folder + "/")), key=len, default=None)


def violations(path: str, text: str) -> Iterator[str]:
    own = folder_of(path)
    assert own is not None
    for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE):
        if ".." in header or folder_of(header) not in (None, own, *MAY_USE[own]):
            yield f"{path}: {own} may not include {header}"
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
