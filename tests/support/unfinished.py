"""Copies of a model as they are before its download has ended."""

import shutil

import gguf


def header_bytes(file):
    if file.suffix == ".gguf":
        return int(gguf.GGUFReader(file).data_offset)
    with file.open("rb") as opened:
        return 8 + int.from_bytes(opened.read(8), "little")


def cut_copy(model, folder):
    """Each file of weights ends with its header."""
    folder.mkdir()
    for file in model.iterdir() if model.is_dir() else [model]:
        if file.suffix in (".gguf", ".safetensors"):
            with file.open("rb") as opened:
                (folder / file.name).write_bytes(opened.read(header_bytes(file)))
        elif file.suffix == ".json":
            shutil.copy(file, folder)
    return folder if model.is_dir() else folder / model.name


def config_copy(model, folder):
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    return folder
