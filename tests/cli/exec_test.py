"""`hostmoe exec`. HOSTMOE names the command, so scripts/test-wheel can run this on each kind of installation."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

HOSTMOE = os.environ["HOSTMOE"]
PLAIN = {"PATH": os.environ["PATH"]}
REPORT = """
#include <stdio.h>
#include <stdlib.h>
int main(void) { return puts(getenv("LD_PRELOAD") ? "preloaded" : "stock"), 7; }
"""


def run(*arguments, command=HOSTMOE, variables=None, **options):
    line = [command, "exec", *arguments]
    environment = PLAIN | (variables or {})
    return subprocess.run(line, env=environment, capture_output=True, text=True, timeout=60, check=False, **options)


def compiled(path, *flags):
    subprocess.run(["cc", "-x", "c", "-", "-o", path, *flags], input=REPORT, text=True, check=True)
    return path


def lines_about(process, *names):
    return [line for line in process.stdout.splitlines() if line.startswith(names)]


def assert_off(result, reason, variable="stock"):
    (line,) = result.stderr.splitlines()
    assert line.startswith("hostmoe: off")
    assert reason in line
    assert (result.stdout, result.returncode) == (f"{variable}\n", 7)


@pytest.fixture(scope="module")
def library():
    path = Path(run("--print-library").stdout.removesuffix("\n"))
    assert path.is_absolute()
    assert path.name == "libhostmoe-llama.so"
    return path


@pytest.mark.parametrize("separator", [["--"], []])
def test_the_program_gets_its_arguments_as_they_are(separator):
    arguments = ["--help", "", "--", "a b", "010", "info", "--print-library", "[1,2]"]
    assert run(*separator, "printf", "%s|", *arguments).stdout.split("|") == [*arguments, ""]


def test_the_library_is_loaded(library):
    assert str(library) in run("cat", "/proc/self/maps").stdout


@pytest.mark.parametrize(("before", "after"), [("", ""), ("libm.so.6 libdl.so.2", ":libm.so.6 libdl.so.2")])
def test_it_goes_before_other_preloads(library, before, after):
    assert run("printenv", "LD_PRELOAD", variables={"LD_PRELOAD": before}).stdout == f"{library}{after}\n"


@pytest.mark.parametrize("variables", [{}, {"LC_CTYPE": "C", "EMPTY": "", "odd-name": "a=b\nc"}])
def test_the_environment_is_otherwise_unchanged(library, variables):
    entries = run("env", "-0", variables=variables).stdout.split("\0")[:-1]
    assert dict(entry.split("=", 1) for entry in entries) == PLAIN | variables | {"LD_PRELOAD": str(library)}


def test_the_process_its_input_and_its_status_are_the_programs():
    command = [HOSTMOE, "exec", "sh", "-c", 'read -r line; echo "$$ $line"; exit 42']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.communicate("hello\n", timeout=60)[0] == f"{process.pid} hello\n"
    assert process.returncode == 42
    assert run("sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM


def test_no_descriptor_is_left_open():
    assert run("ls", "/proc/self/fd").stdout.split() == ["0", "1", "2", "3"]  # The last is the listing itself.


@pytest.mark.parametrize("variables", [{}, {"OMP_PROC_BIND": "true"}, {"GOMP_CPU_AFFINITY": "0"}])
def test_signals_and_affinity_are_inherited(variables):
    def prepare():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    status, names = ["cat", "/proc/self/status"], ("SigIgn", "SigBlk", "Cpus_allowed_list")
    stock = subprocess.run(status, capture_output=True, text=True, check=True, preexec_fn=prepare)
    assert lines_about(run(*status, variables=variables, preexec_fn=prepare), *names) == lines_about(stock, *names)


def test_it_fails_as_a_shell_does(tmp_path):
    (tmp_path / "plain").touch()
    for program, status in [("no-such-program", 127), ("", 127), ("./missing", 127), ("./plain", 126), ("/", 126)]:
        result = run("--", program, cwd=tmp_path)
        assert result.returncode == status
        assert result.stderr.startswith(f"hostmoe: cannot run '{program}'")
    assert run("plain", variables={"PATH": str(tmp_path)}).returncode == 126
    for arguments in [[], ["--"], ["--nonsense", "true"], ["--print-library", "true"]]:
        assert run(*arguments).returncode == 2


@pytest.mark.parametrize("first_line", ["#!/bin/sh", ""])
def test_a_script_passes_it_on(tmp_path, first_line):
    script = tmp_path / "script"
    script.write_text(f"{first_line}\n{compiled(tmp_path / 'program')}\n")
    script.chmod(0o755)
    result = run(script)
    assert (result.stdout, result.stderr) == ("preloaded\n", "")


@pytest.mark.parametrize(("name", "value"), [("HOSTMOE_THREADS", "many"), ("HOSTMOE_ISA", "avx3")])
def test_a_bad_setting_stops_it_at_once(name, value):
    result = run("echo", "ran", variables={name: value})
    assert (result.returncode, result.stdout) == (1, "")
    assert name in result.stderr


@pytest.mark.parametrize("flag", ["-static", "-static-pie"])
def test_a_static_program_is_told_so_and_keeps_the_variable_for_its_children(tmp_path, flag):
    compiled(tmp_path / "llama", flag)
    (tmp_path / "earlier/llama").mkdir(parents=True)
    result = run("llama", variables={"PATH": f"{tmp_path}/earlier::"}, cwd=tmp_path)
    assert_off(result, "statically linked; use a llama.cpp built with shared libraries", variable="preloaded")


def test_a_program_with_another_c_library_runs_as_stock(tmp_path):
    (loader,) = {word for word in Path("/proc/self/maps").read_text().split() if "/ld-" in word}
    (tmp_path / "ld-musl.so.1").symlink_to(loader)
    assert_off(run(compiled(tmp_path / "llama", f"-Wl,--dynamic-linker={tmp_path}/ld-musl.so.1")), "another C library")
    assert run(loader, compiled(tmp_path / "program")).stdout == "preloaded\n"


def test_a_program_for_another_architecture_is_named(tmp_path):
    program = compiled(tmp_path / "llama")
    with program.open("r+b") as file:
        file.seek(18)
        file.write(b"\xfe\xfe")  # No machine has this e_machine, so no emulator takes it.
    result = run(program)
    assert result.returncode == 126
    assert "another architecture" in result.stderr


def test_a_program_that_gains_privileges_runs_as_stock(tmp_path):
    groups = {1} if os.geteuid() == 0 else set(os.getgroups()) - {os.getgid()}
    if (
        not groups
        or os.statvfs(tmp_path).f_flag & os.ST_NOSUID
        or "NoNewPrivs:\t1" in Path("/proc/self/status").read_text()
    ):
        pytest.skip("no program can gain a group here")
    program = compiled(tmp_path / "llama")
    program.chmod(0o6755)
    assert run(program).stdout == "preloaded\n"  # It gains nothing from its own user and group.
    os.chown(program, -1, min(groups))
    program.chmod(0o2755)
    assert_off(run(program), "setuid")


def test_it_works_through_a_link(tmp_path, library):
    (tmp_path / "link").symlink_to(HOSTMOE)
    assert run("printenv", "LD_PRELOAD", command="./link", cwd=tmp_path).stdout == f"{library}\n"


@pytest.fixture
def copy_to(tmp_path, library):
    """Copies the command and its libraries, from a build folder or from an installation."""
    (command,) = (path for path in (library.parent / "hostmoe", library.parent / "../bin/hostmoe") if path.is_file())

    def copy(name):
        for folder, files in [("bin", [command]), ("lib", library.parent.glob("lib*.so*"))]:
            (tmp_path / name / folder).mkdir(parents=True)
            for file in files:
                shutil.copy(file, tmp_path / name / folder)
        return tmp_path / name / "bin/hostmoe"

    return copy


@pytest.mark.parametrize("name", ["my programs", "a:b", "$LIB"])
def test_any_folder_will_do(tmp_path, copy_to, name):
    options = {"command": copy_to(name), "variables": {"XDG_CACHE_HOME": str(tmp_path / "cache")}}
    for _ in ("makes a link", "finds it"):
        result = run("sh", "-c", "cd / && cat /proc/self/maps", **options)
        assert result.stderr == ""
        assert any(f"/{name}/" in line and "libhostmoe-llama" in line for line in result.stdout.splitlines())
    assert Path(run("--print-library", **options).stdout.strip()).with_name("libhostmoe-ggml.so").exists()


def test_links_are_not_kept_where_others_can_write(tmp_path, copy_to):
    shared = tmp_path / f"cache/hostmoe-links-{os.geteuid()}"
    shared.mkdir(parents=True)
    shared.chmod(0o777)
    variables = {"XDG_CACHE_HOME": str(shared.parent), "HOME": str(tmp_path)}
    assert run("--print-library", command=copy_to("a b"), variables=variables).stdout.startswith(f"{tmp_path}/.cache/")


def test_a_missing_library_is_an_error(copy_to):
    command = copy_to("prefix")
    (command.parent / "../lib/libhostmoe-llama.so").unlink()
    result = run("echo", "ran", command=command)
    assert (result.returncode, result.stdout) == (1, "")
    assert "libhostmoe-llama.so is missing" in result.stderr
