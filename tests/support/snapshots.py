"""The folders of small real models, which are downloaded once."""

from pathlib import Path


def snapshot(repo):
    from huggingface_hub import snapshot_download

    wanted = {
        "allow_patterns": ["*.json", "model.safetensors", "merges.txt", "vocab.txt", "*.model"]
    }
    wanted["ignore_patterns"] = ["onnx/*"]
    try:
        folder = Path(snapshot_download(repo, local_files_only=True, **wanted))
        if (folder / "model.safetensors").exists():
            return folder
    except OSError:
        pass
    return Path(snapshot_download(repo, **wanted))
