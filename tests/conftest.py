import os
import signal
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.snapshots import snapshot
from tgi_py.system.devices import find_gpus

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # other test processes need the cores
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# A shell's background job ignores SIGINT, and so would every server that the tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Triton reads TRITON_INTERPRET when it is imported, by transformers too, which other conftests do
# before pytest has parsed its options. xdist's workers inherit the environment.
if "--compiled" in sys.argv:
    os.environ["TRITON_INTERPRET"] = "0"
elif find_gpus().obstacle and "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"

KERNEL_TESTS = Path(__file__).parent / "kernels"


def pytest_addoption(parser):
    parser.addoption(
        "--compiled",
        action="store_true",
        help="run the tests that compile Triton's kernels and execute their PTX on the CPU, and "
        "no others: one process cannot both compile and interpret",
    )


def pytest_configure(config):
    if config.option.compiled and os.environ.get("TRITON_INTERPRET") != "0":
        raise pytest.UsageError("--compiled works only on the command line itself")


def pytest_report_header(config):
    if config.option.compiled and find_spec("triton"):
        return f"compiling with Triton {version('triton')}"
    return None


def _is_for_this_run(path, config):
    if path.is_relative_to(KERNEL_TESTS / "compiled"):
        return config.option.compiled
    return not config.option.compiled or path.is_relative_to(KERNEL_TESTS / "conformance")


def pytest_ignore_collect(collection_path, config):
    if collection_path.is_file() and not _is_for_this_run(collection_path, config):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    """A file that is named on the command line gets past `pytest_ignore_collect`."""
    config.hook.pytest_deselected(items=[i for i in items if not _is_for_this_run(i.path, config)])
    items[:] = [item for item in items if _is_for_this_run(item.path, config)]


@pytest.fixture(scope="session")
def smollm():
    """The folder of the default model."""
    return snapshot("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smolvlm():
    return snapshot("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def minilm():
    return snapshot("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def ms_marco():
    return snapshot("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def bert_ner():
    return snapshot("dslim/bert-base-NER")


@pytest.fixture(scope="session")
def sst2():
    return snapshot("distilbert/distilbert-base-uncased-finetuned-sst-2-english")


@pytest.fixture(scope="session")
def gpt2():
    return snapshot("openai-community/gpt2")


@pytest.fixture(scope="session")
def flan_t5():
    return snapshot("google/flan-t5-small")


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
