"""PyTorch's own formats, with torch.save and torch.load as the oracle."""

import asyncio
import json
import os
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.store.starting import (
    WEIGHTS,
    assert_same,
    assert_starts,
    edit_json,
    read_all,
    refusal,
    settings_for,
    start,
    state_of,
    take_weights,
    zero_some,
)
from tgi_py.cli.convert import convert
from tgi_py.errors import Fault
from tgi_py.store.fetch import fetch_checkpoint
from tgi_py.store.location import LocalFolder
from tgi_py.store.open_repo import open_repo
from tgi_py.store.weight_files import find_weights
from tgi_py.weights import convert as writer
from tgi_py.weights.checkpoint import open_checkpoint

BIN = "pytorch_model.bin"
FORMATS = {
    "zip": {},
    "legacy": {"_use_new_zipfile_serialization": False},
    "protocol 4": {"pickle_protocol": 4},
}
each_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)


def manifest(folder):
    async def run():
        async with await open_repo(LocalFolder(folder), settings_for(folder)) as repo:
            return await fetch_checkpoint(repo, await find_weights(repo))

    return asyncio.run(run())


def as_awkward_bins(folder, **options):
    """An empty first shard, then views of one storage, then transposed tensors."""
    tensors = take_weights(folder)
    names = list(tensors)
    pool = torch.cat([tensors[name].flatten() for name in names[::2]])
    views = zip(names[::2], pool.split([tensors[n].numel() for n in names[::2]]), strict=True)
    shards = [
        {},
        {name: view.view_as(tensors[name]) for name, view in views},
        {name: tensors[name].t().contiguous().t() for name in names[1::2]},
    ]
    index = {}
    for number, shard in enumerate(shards, 1):
        torch.save(shard, folder / (file := f"pytorch_model-{number:05}-of-00003.bin"), **options)
        index |= dict.fromkeys(shard, file)
    (folder / f"{BIN}.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def odd_tensors():
    base = torch.arange(120.0).view(4, 5, 6)
    dtypes = (torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.uint8, torch.bool)
    return {
        **{str(dtype): base.to(dtype) for dtype in dtypes},
        "scalar": torch.tensor(3.5),
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(base[0].clone()),
        "strided": base[1:, ::2, 1:4],
        "permuted": base.permute(2, 0, 1),
        "expanded": torch.arange(6).expand(4, 6),
        "offset": base[2],
    }


@pytest.mark.parametrize("options", [*FORMATS.values(), None], ids=[*FORMATS, "safetensors"])
def test_every_kind_of_tensor_and_slice_reads_as_torch_gives_it(tmp_path, options, monkeypatch):
    monkeypatch.setattr("tgi_py.weights.checkpoint._BLOCK_BYTES", 250)
    tensors = odd_tensors()
    if options is None:
        save_file(
            {k: v.detach().contiguous().clone() for k, v in tensors.items()}, tmp_path / WEIGHTS
        )
    else:
        torch.save({"state_dict": tensors, "epoch": 3}, tmp_path / BIN, **options)
    with open_checkpoint(manifest(tmp_path)) as checkpoint:
        assert set(checkpoint.names) == set(tensors)
        for name, tensor in tensors.items():
            assert (checkpoint.shape(name), checkpoint.dtype(name)) == (tensor.shape, tensor.dtype)
            for index in [(), (slice(1, 3),), (slice(1, 99), slice(2, 4)), (slice(0, 4, 2),)]:
                if len(index) <= tensor.dim():
                    got = checkpoint.read(name, *index)
                    assert torch.equal(got, tensor[index]) and got.is_contiguous(), (name, index)


def test_a_modules_state_dict_and_fp8_load(tmp_path):
    state = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).state_dict()
    state["fp8"] = torch.arange(4.0).to(torch.float8_e4m3fn)
    torch.save(state, tmp_path / BIN)
    got = read_all(manifest(tmp_path))
    assert all(torch.equal(got[name].float(), state[name].float()) for name in state)


@each_format
def test_awkward_shards_start_with_no_conversion(folder, tiny, options):
    before = state_of(as_awkward_bins(folder, **options))
    assert_starts(folder, tiny)
    assert state_of(folder) == before
    (folder / f"{BIN}.index.json").unlink()  # so that the empty one is read too
    assert_starts(folder, tiny)


@pytest.mark.parametrize("no_cache", [False, True])
def test_bins_stream_from_s3(s3, bucket, folder, tiny, no_cache):
    s3.upload(as_awkward_bins(folder), bucket)
    assert_starts(f"s3://{bucket}", tiny, no_cache=no_cache)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@each_format
def test_a_pickle_that_names_anything_else_is_refused_and_not_run(folder, tmp_path, options):
    extra = {"extra": MakesAFolder(tmp_path / "ran")}
    torch.save(take_weights(folder) | extra, folder / BIN, **options)
    assert "posix.mkdir" in refusal(folder, "unsafe-pickle")
    assert not (tmp_path / "ran").exists()


def test_damage_that_torch_would_load_is_found(folder, s3, bucket):
    torch.save(take_weights(folder), folder / BIN)
    zero_some(folder / BIN)
    assert zipfile.ZipFile(folder / BIN).testzip()
    assert BIN in refusal(folder, "hash-mismatch")
    s3.upload(folder, bucket)
    refusal(f"s3://{bucket}", "hash-mismatch")


@pytest.mark.parametrize(("kind", "code"), [("zip", "bad-header"), ("legacy", "wrong-size")])
def test_a_cut_file_is_named(folder, kind, code):
    torch.save(take_weights(folder), folder / BIN, **FORMATS[kind])
    os.truncate(folder / BIN, (folder / BIN).stat().st_size - 5000)
    assert "cut" in refusal(folder, code)


def test_a_bin_renamed_to_safetensors_loads(folder, tiny):
    torch.save(take_weights(folder), folder / WEIGHTS)
    assert_starts(folder, tiny)


class TestConvert:
    def test_it_writes_shards_that_transformers_loads(self, folder, tiny, tmp_path):
        from transformers import AutoModelForCausalLM

        before, out = state_of(as_awkward_bins(folder)), tmp_path / "out"
        convert(settings_for(folder), out, max_shard_bytes=150_000)
        assert state_of(folder) == before
        files = sorted(out.glob("*.safetensors"))
        assert len(files) > 2 and all(file.stat().st_size < 155_000 for file in files)
        assert not list(out.glob("*.bin*")) and not list(out.glob(".*"))
        assert_same(AutoModelForCausalLM.from_pretrained(out).state_dict(), tiny)
        assert_starts(out, tiny)

    @pytest.mark.parametrize("tied", [True, False])
    def test_a_shared_head_is_dropped_only_if_the_config_ties_it(self, folder, tmp_path, tied):
        tensors = take_weights(folder)
        torch.save(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, folder / BIN)
        edit_json(folder / "config.json", tie_word_embeddings=tied)
        convert(settings_for(folder), tmp_path / "out")
        assert ("lm_head.weight" in load_file(tmp_path / "out" / WEIGHTS)) != tied

    def test_an_adapter_stays_an_adapter(self, tmp_path):
        (source := tmp_path / "adapter").mkdir()
        (source / "adapter_config.json").write_text("{}")
        torch.save({"a": torch.ones(2)}, source / "adapter_model.bin")
        convert(settings_for(source), tmp_path / "out")
        assert load_file(tmp_path / "out/adapter_model.safetensors")["a"].tolist() == [1, 1]

    def test_values_are_compared_and_a_failure_leaves_nothing(self, tiny, tmp_path, monkeypatch):
        def careless(tensors, file, metadata):
            save_file({name: tensor * 0 for name, tensor in tensors.items()}, file)

        monkeypatch.setattr(writer, "save_file", careless)
        with pytest.raises(Fault, match="convert-mismatch"):
            convert(settings_for(tiny), tmp_path / "out")
        assert not (tmp_path / "out").exists()

    def test_weights_with_no_config_convert_with_a_warning(self, folder, tiny, tmp_path, caplog):
        (folder / "config.json").unlink()
        convert(settings_for(folder), tmp_path / "out")
        assert_same(load_file(tmp_path / "out" / WEIGHTS), tiny)
        assert "lacks config.json" in caplog.text

    def test_it_overwrites_nothing(self, folder):
        before = state_of(folder)
        for destination in (folder, folder / "config.json"):
            with pytest.raises(Fault, match="bad-destination"):
                convert(settings_for(folder), destination)
        assert state_of(folder) == before


@pytest.mark.parametrize("no_cache", [False, True])
def test_transformers_gets_a_whole_folder(s3, bucket, folder, tiny, no_cache):
    from transformers import AutoModelForCausalLM

    s3.upload(as_awkward_bins(folder), bucket)
    model = start(f"s3://{bucket}", no_cache=no_cache)
    model.fetch.manifest.extras = model.files
    with open_checkpoint(model.fetch.manifest.encode()) as checkpoint:
        whole = checkpoint.folder()
        assert_same(AutoModelForCausalLM.from_pretrained(whole).state_dict(), tiny)
    assert not whole.exists()


@each_format
def test_tensors_that_carry_attributes_load(folder, tiny, options):
    tensors = take_weights(folder)
    for number, name in enumerate(tensors):
        if number % 2:
            tensors[name] = torch.nn.Parameter(tensors[name])
        tensors[name].tensor_model_parallel = True
        tensors[name].notes = {"device": torch.device("cpu"), "grad": torch.ones(2), "raw": b"\xff"}
        if "pickle_protocol" not in options:
            tensors[name].ranks = {0, 1}
    torch.save(tensors, folder / BIN, **options)
    assert_starts(folder, tiny)

    next(iter(tensors.values())).hook = os.getcwd
    torch.save(tensors, folder / BIN, **options)
    assert "getcwd" in refusal(folder, "unsafe-pickle")


@pytest.mark.parametrize("name", [WEIGHTS, BIN])
def test_four_bit_floats_are_read_as_their_bytes(tmp_path, name):
    pytest.importorskip("safetensors", "0.6", reason="an older one cannot write F4")
    codes = torch.arange(24, dtype=torch.uint8).view(3, 8)
    tensors = {"codes": codes.view(torch.float4_e2m1fn_x2), "after": torch.ones(2)}
    (torch.save if name == BIN else save_file)(tensors, tmp_path / name)
    read = read_all(manifest(tmp_path))
    assert torch.equal(read["codes"], codes) and torch.equal(read["after"], torch.ones(2))
