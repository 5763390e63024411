"""The cache of packed weights gives the answers of a start without it, whatever befalls it."""

import hashlib
import os
import shutil
import threading

import pytest
import torch

from tests.support.adapters import write_random
from tests.support.runner import Driver
from tests.support.tiny import make_tiny
from tgi_py.errors import Fault
from tgi_py.weights import linear, packed_cache
from tgi_py.weights.checkpoint import Checkpoint


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of packed weights. Compiled kernels stay where the other tests have them."""
    monkeypatch.setattr(packed_cache, "MIN_CHECKPOINT_BYTES", 0)
    monkeypatch.setattr(packed_cache, "cache_home", lambda: tmp_path / "home")
    return tmp_path / "home" / "packed"


@pytest.fixture
def quantized(monkeypatch):
    """Gets an entry for each matrix that is quantised."""
    calls, quantize = [], linear.quantize
    monkeypatch.setattr(linear, "quantize", lambda *args: calls.append(1) or quantize(*args))
    return calls


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16)


def answer(folder, **flags):
    driver = Driver(folder, **{"quantize": "int4", "max_batch_size": 1} | flags)
    for thread in threading.enumerate():
        if thread.name == "packed":
            thread.join()
    [out] = driver.generate([range(3, 20)], 4)
    return out.tokens, out.logprobs


@pytest.mark.parametrize(
    ("family", "changes", "scheme"),
    [
        ("llama", {"tie_word_embeddings": True}, "int4"),
        ("qwen2_moe", {}, "int8"),
        ("gpt2", {}, "bitsandbytes-nf4"),
    ],
)
def test_a_second_start_quantises_nothing(tmp_path, cache, quantized, family, changes, scheme):
    folder = make_tiny(tmp_path / "model", family, torch.bfloat16, **changes)
    first = answer(folder, quantize=scheme)
    assert quantized and len(list(cache.iterdir())) == 1
    quantized.clear()
    assert answer(folder, quantize=scheme) == first
    assert not quantized


def test_other_weights_or_flags_never_hit(tmp_path, cache):
    folder = make_tiny(tmp_path / "model", dtype=torch.bfloat16)
    first, times = answer(folder), (folder / "model.safetensors").stat()
    assert answer(folder, quantize="int8") != first

    other = make_tiny(tmp_path / "other", dtype=torch.bfloat16, seed=1)
    shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
    os.utime(folder / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert answer(folder) == answer(other, packed_cache_size=0) != first


def test_damage_to_a_cached_copy_does_not_outlive_it(tmp_path, quantized):
    root = tmp_path / "models--org--name"
    folder = make_tiny(root / "snapshots" / ("0" * 40), dtype=torch.bfloat16)
    link = folder / "model.safetensors"
    whole = link.read_bytes()
    (root / "blobs").mkdir()
    blob = link.rename(root / "blobs" / hashlib.sha256(whole).hexdigest())
    link.symlink_to(f"../../blobs/{blob.name}")
    right, times = answer(folder, packed_cache_size=0), blob.stat()

    def answer_with(data):
        """The size and mtime stay, so the file is not hashed again."""
        blob.write_bytes(data)
        os.utime(blob, ns=(times.st_atime_ns, times.st_mtime_ns))
        return answer(folder)

    half = len(whole) // 4 * 2
    assert answer_with(whole[:half] + whole[half + 2 :] + bytes(2)) != right
    assert answer_with(whole) == right
    quantized.clear()
    assert answer(folder) == right and not quantized


def test_a_merged_adapter_is_part_of_the_key(tmp_path, model):
    from transformers import AutoConfig

    write_random(tmp_path / "lora", AutoConfig.from_pretrained(model).to_dict(), strength=0.5)
    flags = {"adapter_id": str(tmp_path / "lora"), "merge_adapter_weights": True}
    assert answer(model) != answer(model, **flags) == answer(model, packed_cache_size=0, **flags)


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "a tensor": lambda data: flip(data, 1000),
    "the index": lambda data: flip(data, len(data) - 40),
    "its length": lambda data: flip(data, len(data) - 6),
    "cut short": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "empty": lambda data: b"",
}


def test_a_damaged_file_is_made_again(model, cache, caplog):
    first = answer(model)
    [file] = cache.iterdir()
    whole = file.read_bytes()
    for name, damage in DAMAGE.items():
        caplog.clear()
        file.write_bytes(damage(whole))
        assert answer(model) == first, name
        assert "is unusable" in caplog.text and file.read_bytes() == whole, name


def test_another_models_file_is_not_believed(model, cache):
    first = answer(model)
    [file] = cache.iterdir()
    answer(model, quantize="int8")
    [other] = set(cache.iterdir()) - {file}
    other.replace(file)
    assert answer(model) == first


@pytest.mark.parametrize(
    "flags", [{"no_cache": True}, {"packed_cache_size": 1000}, {"quantize": None}]
)
def test_nothing_is_written(model, cache, flags):
    answer(model, **flags)
    assert not list(cache.glob("*"))


def test_weights_that_fail_their_check_are_not_saved(model, cache, monkeypatch):
    def fail(self):
        raise Fault("hash-mismatch", "damaged", "fetch it again")

    monkeypatch.setattr(Checkpoint, "finish", fail)
    with pytest.raises(Fault):
        answer(model)
    assert not cache.exists()


def test_a_folder_that_cannot_be_written_is_no_obstacle(model, cache):
    cache.parent.write_text("a file where the folder should be")
    assert answer(model) == answer(model, packed_cache_size=0)


def test_the_least_recently_used_file_makes_room(model, cache):
    answer(model)
    [used] = cache.iterdir()
    old, newer = cache / "old.packed", cache / "newer.packed"
    for age, path in enumerate([newer, old, used]):
        if path != used:
            path.write_bytes(bytes(1 << 20))
        os.utime(path, (1000 - age, 1000 - age))
    answer(model)
    answer(model, quantize="int8", packed_cache_size=2 << 20)
    assert [path.exists() for path in (old, newer, used)] == [False, True, True]
    assert len(list(cache.iterdir())) == 3
