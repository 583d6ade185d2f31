"""The smallest published model with routed experts."""

import subprocess
import sys

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# It is long enough to be streamed.
LONG_TEXT = (
    "The lighthouse keeper climbed the stairs each evening, lit the great lamp, wrote the wind and the tide into his "
    "book, and then sat down by the window to count the ships. One stormy night in November, he saw"
)


def download_granite():
    """It takes a process of its own, because a suite may keep its own from the hub."""
    program = f"import huggingface_hub as hub; print(hub.snapshot_download({GRANITE!r}))"
    command = ["env", "--unset=HF_HUB_OFFLINE", sys.executable, "-c", program]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
