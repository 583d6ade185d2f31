"""Runs a worker, and keeps it stopped between requests: some engines spin while they are idle."""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import tempfile
from pathlib import Path

from .engine import CannotRun

TIME_LIMIT_SECONDS = 600
PINNED_OPENMP = {"OMP_PLACES": "cores", "OMP_PROC_BIND": "close"}


class Process:
    def __init__(
        self, python: str, cpus: list[int] | None, worker: str = f"{__package__}.worker", **variables: str
    ) -> None:
        """`worker` is the module that it runs. A PYTHONPATH among the variables is added to ours."""
        paths = [str(Path(__file__).parents[2]), *filter(None, [variables.get("PYTHONPATH")])]
        environment = os.environ | {
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages for all, whether they ask or not
            "OPENBLAS_NUM_THREADS": "1",  # the reference must leave no thread spinning
            **variables,
            "PYTHONPATH": os.pathsep.join(paths),
        }

        def settle() -> None:
            os.sched_setaffinity(0, cpus or os.sched_getaffinity(0))
            os.setpgid(0, 0)  # stopped in our group, it would be hung up when the shell that started us ends

        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        self.child = subprocess.Popen(
            [python, "-m", worker],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=environment,
            preexec_fn=settle,
        )

    def ask(self, method: str, *arguments: object) -> float:
        """Calls a method of its Worker. Raises CannotRun."""
        assert self.child.stdin
        assert self.child.stdout
        self.child.send_signal(signal.SIGCONT)
        try:
            pickle.dump((method, arguments), self.child.stdin)
            self.child.stdin.flush()
            if not select.select([self.child.stdout], [], [], TIME_LIMIT_SECONDS)[0]:
                raise CannotRun(f"no answer in {TIME_LIMIT_SECONDS} s")
            answer = pickle.load(self.child.stdout)
        except (EOFError, BrokenPipeError):
            raise CannotRun(self.cause_of_death()) from None
        finally:
            self.child.send_signal(signal.SIGSTOP)
        if isinstance(answer, CannotRun):
            raise answer
        return float(answer)

    def printed(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def cause_of_death(self) -> str:
        status = self.child.wait()
        last_words = self.printed().strip().rpartition("\n")[2]
        return f"{signal.Signals(-status).name if status < 0 else f'exit status {status}'}: {last_words}".rstrip(": ")

    def close(self) -> None:
        self.child.kill()
        with contextlib.suppress(BrokenPipeError):
            self.child.communicate()
        self.log.close()
