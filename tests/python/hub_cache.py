"""A model in the hub's cache, as a runtime's download leaves it."""

import json
import shutil


def cache_model(folder, cache, repository):
    """The repository's listing also names a file that was not fetched. Returns the model's folder."""
    storage, commit = cache / f"models--{repository.replace('/', '--')}", "0" * 40
    snapshot = shutil.copytree(folder, storage / "snapshots" / commit)
    for name in ("refs", "trees"):
        (storage / name).mkdir()
    (storage / "refs/main").write_text(commit)
    files = {path.name: {"size": path.stat().st_size, "blob_id": commit} for path in snapshot.iterdir()}
    files["README.md"] = {"size": 1, "blob_id": commit}
    (storage / f"trees/{commit}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    return snapshot
