"""write_metadata.py FOLDER VERSION makes the package in FOLDER look installed, with pyproject.toml's entry points."""

import sys
from configparser import ConfigParser
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest depends on it there.

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
folder = Path(sys.argv[1]) / "hostmoe.dist-info"
folder.mkdir(exist_ok=True)
(folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {sys.argv[2]}\n")
entry_points = ConfigParser()
entry_points.read_dict(project["entry-points"])
with (folder / "entry_points.txt").open("w") as file:
    entry_points.write(file)
