"""The command that `hostmoe plan` prints, on a published model."""

from granite import download_granite
from printed_commands import completion_from, printed_command


def test_the_printed_command_serves_granite(tmp_path):
    line = printed_command("sglang", download_granite(), "--vram", 0)
    # With its usual TCP store, PyTorch would listen on every interface.
    settings = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (tmp_path / "store").as_uri()}
    answer = completion_from(line, tmp_path / "log", "The capital of France is", **settings)
    assert "Paris" in answer["choices"][0]["text"]
    assert "hostmoe holds the experts of 24 layers" in (tmp_path / "log").read_text()
