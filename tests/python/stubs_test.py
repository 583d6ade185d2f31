"""_core.pyi against the extension that it describes."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import hostmoe

PACKAGE = Path(hostmoe.__file__).parent


def test_the_stubs_have_the_extensions_names(tmp_path):
    # No stub can say that a function is nanobind's, or that a class has its metaclass or no constructor.
    unmade = "BackendInfo|Counters|Future|Layer|StoredTensor"
    (tmp_path / "allowed").write_text(rf"hostmoe\._core\.(_check_free_memory|[A-Z]\w+|({unmade})\.__init__)")
    command = [sys.executable, "-m", "mypy.stubtest", "--allowlist", "allowed", "hostmoe._core"]
    environment = os.environ | {"MYPYPATH": str(PACKAGE.parent)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


def parameters(arguments):
    positional = [each.arg for each in arguments.posonlyargs + arguments.args]
    return positional, len(arguments.defaults), [each.arg for each in arguments.kwonlyargs]


def test_the_stubs_have_the_extensions_parameters():
    """stubtest leaves these out, since `inspect` cannot read nanobind's signatures."""
    stubs = ast.parse((PACKAGE / "_core.pyi").read_text())
    classes = [node for node in stubs.body if isinstance(node, ast.ClassDef) and node.name[0] != "_"]
    exported = {name for name in dir(hostmoe._core) if name[0] != "_"}
    assert {node.name for node in classes} == exported == set(hostmoe.__all__) - {"Error"}
    for node in classes:
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and not member.decorator_list:
                signature = vars(getattr(hostmoe._core, node.name))[member.name].__nb_signature__[0][0]
                parsed = ast.parse(re.sub(r"\\=?\d+", "...", signature) + ": ...").body[0].args
                assert parameters(parsed) == parameters(member.args), signature
