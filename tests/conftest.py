import os
from pathlib import Path

import pytest

from tgi_py.core.devices import survey

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # other test processes need the cores
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
if survey().obstacle:
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported, by transformers too


def _snapshot(repo):
    from huggingface_hub import snapshot_download

    wanted = {"allow_patterns": ["*.json", "model.safetensors", "merges.txt", "*.model"]}
    wanted["ignore_patterns"] = ["onnx/*"]
    try:
        folder = Path(snapshot_download(repo, local_files_only=True, **wanted))
        if (folder / "model.safetensors").exists():
            return folder
    except OSError:
        pass
    return Path(snapshot_download(repo, **wanted))


@pytest.fixture(scope="session")
def smollm():
    """The folder of the default model."""
    return _snapshot("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2():
    return _snapshot("openai-community/gpt2")


@pytest.fixture(scope="session")
def flan_t5():
    return _snapshot("google/flan-t5-small")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.tiny import make_tiny

    return make_tiny(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def shared():
    """The maintainers' reference files, which lie beside some checkouts."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("no ../shared beside the checkout")
    return folder
