"""Copies the licence notices of what the wheel carries, or has compiled in, to a folder for each library."""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path


def notices(toolchain: Path, requirements: Path) -> Iterator[tuple[str, list[Path]]]:
    records = (json.loads(file.read_text()) for file in toolchain.glob("conda-meta/*.json"))
    packages = {record["name"]: record for record in records}

    def of_package(name: str, pattern: str = "*") -> list[Path]:
        return list(Path(packages[name]["extracted_package_dir"], "info/licenses").glob(pattern))

    for name in ("cli11", "fmt", "libhwloc", "libiconv", "libxml2-16", "nlohmann_json"):
        yield f"{name}-{packages[name]['version']}", of_package(name)
    # GCC's packages hold only the exception to the GPL, and binutils has the text of that licence.
    gcc = [
        toolchain / "share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION",
        *of_package("binutils_impl_linux-64", "COPYING3"),
    ]
    yield f"libgomp-{packages['libgomp']['version']}", gcc
    yield f"libstdc++-{packages['gxx_impl_linux-64']['version']}", gcc
    yield "onednn", [toolchain / "share/doc/onednn" / name for name in ("LICENSE", "THIRD-PARTY-PROGRAMS")]
    yield "nanobind", list(requirements.glob("nanobind-*/licenses/*"))
    yield (
        "robin_map",
        list(requirements.glob("nanobind/ext/robin_map/include/tsl/robin_map.h")),
    )  # It opens with its own.
    yield "dlpack", list(requirements.glob("apache_tvm_ffi-*/licenses/*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("toolchain", "requirements", "destination"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    found = dict(notices(arguments.toolchain, arguments.requirements))
    if missing := [library for library, files in found.items() if not files]:
        raise SystemExit(f"Found no notice for {', '.join(missing)}: delete {arguments.toolchain}, and try again")
    for library, files in found.items():
        (arguments.destination / library).mkdir(parents=True)
        for file in files:
            shutil.copy(file, arguments.destination / library)


if __name__ == "__main__":
    main()
