"""The comparison's turns, with rows that also say how each side started."""

import re

from ..compare import contest
from ..compare.engine import Entry
from ..compare.process import PINNED_OPENMP, Process
from .entries import Side

START_UP_LINE = re.compile(r"hostmoe(?: (?=holds|reads)|: (?!on,))(.*)")


class Contest(contest.Contest):
    def load(self, entry: Entry) -> None:
        assert isinstance(entry, Side)
        # Both sides of a host are pinned. Two of OpenMP's threads that meet on one core lose milliseconds in each call.
        variables = dict(entry.variables) | (PINNED_OPENMP if entry.host else {})
        process = Process(entry.python, self.settings.cpus, f"{__package__}.worker", **variables)
        self.loaded[entry] = process
        self.load_results[entry] = {
            "start_s": process.ask("time_start", entry),
            "load_s": process.ask("time_load", self.problem, len(self.settings.cpus)),
        }

    def record(self, entry: Entry, **results: object) -> None:
        assert isinstance(entry, Side)
        if "median_us" in results:
            process = self.loaded[entry]
            results |= {"first_call_s": process.ask("first_call"), "said": START_UP_LINE.findall(process.printed())}
        super().record(entry, host=entry.host, is_ours=entry.is_ours, **results)
