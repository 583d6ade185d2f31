"""What the plug-in does for upstream SGLang, as far as it can be done from within the fork, which has no plug-ins."""

import functools
import sys
from typing import Any

from ._backend import check_streams
from ._conflicts import conflicts, refuse


@functools.cache
def attach_to_fork() -> None:
    """Does nothing outside one of the fork's schedulers."""
    scheduler = getattr(sys.modules.get("sglang.srt.managers.scheduler"), "Scheduler", None)
    if scheduler is None or not hasattr(scheduler, "stream_output"):
        return
    refuse(conflicts(sys.modules["sglang.srt.server_args"].get_global_server_args()))
    stock_output = scheduler.stream_output

    @functools.wraps(stock_output)
    def stream_output(*arguments: Any, **keywords: Any) -> Any:
        check_streams()
        return stock_output(*arguments, **keywords)

    scheduler.stream_output = stream_output
