"""The table of settings against the docs and the sources."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PRODUCT = "include settings topology kernels io sources checkpoint cpu_backend c_api cli integrations python"


def product_rows():
    text = subprocess.run([os.environ["HOSTMOE"], "--help"], capture_output=True, text=True, check=True).stdout
    return [" ".join(row.split()) for row in re.split(r"\s(?=HOSTMOE_)", text)[1:]]


def sources(*suffixes):
    files = [file for folder in PRODUCT.split() for file in (ROOT / folder).rglob("*") if file.suffix in suffixes]
    assert files
    return {str(file.relative_to(ROOT)): file.read_text() for file in files}


def test_the_docs_have_the_products_table():
    text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", (ROOT / "docs/settings.md").read_text()).replace("`", "")
    rows = re.findall(r"^\| (HOSTMOE_\w+) \| (.*) \| (.*) \| (.*) \|$", text, re.MULTILINE)
    documented = [f"{name} {meaning} ({values}; default: {default})" for name, values, default, meaning in rows]
    assert documented == product_rows()


def test_one_cpp_file_reads_the_environment():
    texts = sources(".h", ".hpp", ".c", ".cpp")
    readers = [path for path, text in texts.items() if re.search(r"getenv|\b_*environ\b|\benvname\(", text)]
    assert readers == ["settings/environment.cpp"]


def test_python_reads_no_variable_itself():
    """It asks _core._setting. Setting a variable for a child process is no reading."""
    get = r"(getenv|environ\.(get|pop|setdefault))\(\s*f?[\"']HOSTMOE_"
    index = r"environ\[f?[\"']HOSTMOE_[^\]]*\](?!\s*=[^=])"
    test = r"HOSTMOE_\w*[\"'] (not )?in (os\.)?environ"
    assert [path for path, text in sources(".py").items() if re.search(f"{get}|{index}|{test}", text)] == []


def test_every_row_is_read_and_nothing_else_is():
    names = {row.split()[0] for row in product_rows()}
    texts = sources(".hpp", ".cpp", ".py")
    del texts["settings/table.hpp"], texts["settings/environment.cpp"]
    quoted = {name for text in texts.values() for name in re.findall(r'"(HOSTMOE_[A-Z_]+)"', text)}
    assert quoted <= names
    assert names - quoted <= {"HOSTMOE_VLLM", "HOSTMOE_SGLANG"}  # The entry points put these names together.
