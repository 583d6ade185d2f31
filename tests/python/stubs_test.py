"""The generated _core.pyi, as a user's type checker and the extension itself see it."""

import ast
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import random_call

import hostmoe

PACKAGE = Path(hostmoe.__file__).parent
STUBS = ast.parse((PACKAGE / "_core.pyi").read_text())
CLASSES = {node.name: node for node in STUBS.body if isinstance(node, ast.ClassDef) and node.name[0] != "_"}

# With --strict, mypy also fails for an "ignore" that ignores nothing.
PROGRAM = """
from pathlib import Path
from typing_extensions import assert_type
import numpy as np
import hostmoe

class Stream:
    cuda_stream = 0

x = np.zeros((1, 1), np.float32)
backend = hostmoe.Backend(cpus=[0], handoff="host_functions")
layer = backend.load(hostmoe.Experts(None, x, hostmoe.Projection(x, bias=x), activation=hostmoe.Activation("relu2")))
assert_type(layer.forward(x, x, x), np.ndarray[tuple[int, int], np.dtype[np.float32]])
assert_type(layer.submit(x, x, x, output=x), hostmoe.Future)
assert_type(hostmoe.Checkpoint(Path()).files, list[Path])
assert_type(layer.copy_bytes(hostmoe.MatrixCopy(0, "up", x, 4096, scale_type="bf16")), tuple[int, int, int])
hostmoe.Activation(hostmoe.Checkpoint("model").experts(0).activation.kind)
assert_type(hostmoe.__version__, str)
layer.enqueue(Stream(), x, x, x)
layer.join(0).anything
layer.submit(x, x, x).wait().anything

layer.forward(x, None, x)  # type: ignore[arg-type]
layer.join("default")  # type: ignore[arg-type]
hostmoe.Activation("tanh")  # type: ignore[arg-type]
hostmoe.Backend(handoff="polling")  # type: ignore[arg-type]
hostmoe.Checkpoint(3)  # type: ignore[arg-type]
hostmoe.Experts(x, None, x)  # type: ignore[arg-type]
hostmoe.Projection([1.0])  # type: ignore[arg-type]
hostmoe.MatrixCopy(0, "left")  # type: ignore[arg-type]
layer.weight_bytes = 0  # type: ignore[misc]
class Derived(hostmoe.Layer): ...  # type: ignore[misc]
"""


def test_a_type_checker_accepts_right_calls_and_finds_wrong_ones(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    environment = os.environ | {"MYPYPATH": str(PACKAGE.parent)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


def test_every_class_is_exported_and_documented():
    assert set(CLASSES) == set(hostmoe.__all__) - {"Error"}
    assert [name for name, node in CLASSES.items() if not ast.get_docstring(node)] == []
    assert "router_weight" in inspect.getdoc(hostmoe.Layer)


def method(owner, name):
    return next(member for member in CLASSES[owner].body if getattr(member, "name", None) == name)


@pytest.mark.parametrize("name", ["forward", "submit", "enqueue"])
def test_signatures_that_the_binding_spells_out_have_its_parameters(layer, name):
    """The bad stream is noticed only once nanobind has accepted all the names."""
    arguments = method("Layer", name).args
    required = ["default", *random_call()][-len(arguments.args[1:]) :]
    given = {each.arg: value for each, value in zip(arguments.args[1:], required, strict=True)}
    given |= {each.arg: value.value for each, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)}
    if name == "enqueue":
        with pytest.raises(TypeError, match="stream must be"):
            layer.enqueue(**given)
    else:
        output = getattr(layer, name)(**given)
        assert ((output.wait() if name == "submit" else output) == layer.forward(*random_call())).all()


@pytest.mark.parametrize("parameter", ["matrix", "scale_type"])
def test_literals_that_the_binding_spells_out_have_the_names_that_it_takes(parameter):
    arguments = method("MatrixCopy", "__init__").args
    annotation = next(each.annotation for each in arguments.args + arguments.kwonlyargs if each.arg == parameter)
    names = [node.value for node in ast.walk(annotation) if isinstance(node, ast.Constant) and node.value]
    with pytest.raises(ValueError, match=f"one of {', '.join(map(repr, names))}, not"):
        hostmoe.MatrixCopy(**{"expert": 0, "matrix": "up", parameter: "nonsense"})
