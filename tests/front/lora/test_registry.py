"""The front's part: trust, checks and tiers, against shards that only record what they hold."""

import asyncio
import json
import os
import shutil
import threading

import pytest
import torch

from tests.support.adapters import choose, rewrite, write_random
from tests.support.hub import fake_hub
from tests.support.tiny import CONFIGS
from tgi_py.errors import Fault, Forbidden, InvalidRequest, RequestError
from tgi_py.front.lora import cache as lora_cache
from tgi_py.front.lora import fetcher, peft_config
from tgi_py.front.lora.allowlist import SourceAllowlist
from tgi_py.front.lora.fetcher import LoraSource
from tgi_py.front.lora.registry import LoraRegistry
from tgi_py.protocol.request import LoraMerge
from tgi_py.protocol.worker import Capabilities
from tgi_py.settings import Settings
from tgi_py.specs import spec_from_config
from tgi_py.store.location import LocalFolder

CONFIG = CONFIGS["llama"] | {"model_type": "llama"}
LAYER = "base_model.model.model.layers.0"
A = f"{LAYER}.mlp.up_proj.lora_A.weight"


class Shards:
    """A stand-in for the shards that records which adapter each LoRA slot holds."""

    def __init__(self):
        self.held, self.loads, self.refuses = {}, 0, False

    async def load_adapter(self, slot, payload):
        if self.refuses:
            raise Fault("adapter-damaged", "The shard refuses it", "try another")
        assert slot not in self.held
        self.held[slot] = payload
        self.loads += 1
        return len(payload) // 2

    async def evict_adapter(self, slot):
        self.held.pop(slot, None)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "open").mkdir()
    return tmp_path / "open"


@pytest.fixture
def shards():
    return Shards()


@pytest.fixture
async def start(tmp_path, root, shards):
    started = []

    async def start(slots=2, budget=1 << 20, **flags):
        given = {"allow_adapters_from": (str(root),), "max_active_adapters": slots} | flags
        settings = Settings(huggingface_hub_cache=str(tmp_path / "cache"), **given)
        started.append(LoraRegistry(settings, shards, spec_from_config(CONFIG, settings)))
        sizes = dict.fromkeys(["vocab_size", "block_size", "blocks", "slots", "max_length"], 1)
        room = {"adapter_slots": slots, "adapter_bytes": budget, "max_step_tokens": 1}
        await started[-1].start(Capabilities(device="", dtype="", summary="", **sizes, **room))
        return started[-1]

    yield start
    for adapters in started:
        await adapters.close()


@pytest.fixture
def hub(monkeypatch):
    with fake_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_servers")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield hub


async def use(adapters, choice):
    lease = await adapters.acquire(choice)
    lease.release()
    return lease


async def test_it_loads_once_however_many_ask(start, hub, shards, tmp_path):
    hub.add("org/a", write_random(tmp_path / "a", CONFIG))
    adapters = await start(allow_adapters_from=("hub",))
    leases = await asyncio.gather(
        *(use(adapters, choose("org/a", source="hub")) for _ in range(20))
    )
    assert len({lease.slot for lease in leases}) == shards.loads == 1
    assert sum(path.startswith("/api/models/") for _, path in hub.requests) == 1


async def test_eight_adapters_take_turns_in_two_slots(start, root, shards):
    folders = [write_random(root / str(i), CONFIG, i) for i in range(8)]
    adapters = await start()

    async def request(folder):
        lease = await adapters.acquire(choose(folder))
        try:
            for _ in range(3):
                assert shards.held[lease.slot].endswith(weights[folder])
                await asyncio.sleep(0)
        finally:
            lease.release()

    weights = {folder: (folder / "adapter_model.safetensors").read_bytes() for folder in folders}
    tasks = [asyncio.create_task(request(folders[i % 8])) for i in range(550)]
    for task in tasks[500:]:
        await asyncio.sleep(0.001)
        task.cancel()
    await asyncio.gather(*tasks[:500])
    await asyncio.wait(tasks)
    for folder in folders[:2]:  # a slot is left empty if its last caller was a cancelled one
        await request(folder)
    states = sorted(info.state for info in adapters.describe())
    assert states.count("resident") == 2 and states.count("disk") >= 2 and "memory" in states
    assert not any(info.requests for info in adapters.describe())


async def test_a_slow_source_holds_up_no_other_adapter(start, root, monkeypatch):
    slow, quick = (write_random(root / name, CONFIG, len(name)) for name in ("slow", "quick"))
    adapters, opened, real = await start(), threading.Event(), fetcher.open_repo

    async def open_repo(location, *arguments, **options):
        if location.path == slow:
            await asyncio.to_thread(opened.wait)
        return await real(location, *arguments, **options)

    monkeypatch.setattr(fetcher, "open_repo", open_repo)
    waiting = asyncio.create_task(use(adapters, choose(slow)))
    assert (await use(adapters, choose(quick))).slot == 0 and not waiting.done()
    opened.set()
    assert (await waiting).slot == 1


async def test_the_digest_follows_the_content_and_not_the_name(start, root):
    adapters, folder = await start(), write_random(root / "a", CONFIG)
    first = await adapters.acquire(choose(folder))
    assert (await use(adapters, choose(shutil.copytree(folder, root / "b")))).digest == first.digest
    rescaled = await use(adapters, choose(rewrite(folder, lora_alpha=100)))
    retrained = await use(adapters, choose(write_random(folder, CONFIG, seed=1)))
    assert len({first.digest, rescaled.digest, retrained.digest}) == 3
    assert first.slot not in (rescaled.slot, retrained.slot)


async def test_a_failed_load_frees_its_slot(start, root, shards):
    adapters, choice = await start(slots=1), choose(write_random(root, CONFIG))
    shards.refuses = True
    with pytest.raises(RequestError, match="The shard refuses it"):
        await adapters.acquire(choice)
    shards.refuses = False
    assert (await use(adapters, choice)).slot in shards.held


async def test_new_shards_get_the_adapters_in_use_or_say_which_are_lost(start, root, shards):
    folders = [write_random(root / str(i), CONFIG, i) for i in range(3)]
    adapters = await start(slots=3, adapter_memory_fraction=0.0)  # so that none stays in memory
    changed, kept, idle = [await adapters.acquire(choose(folder)) for folder in folders]
    idle.release()
    write_random(folders[0], CONFIG, seed=9)
    before, shards.held = shards.held, {}
    assert await adapters.restore() == {changed.slot}
    assert shards.held == {kept.slot: before[kept.slot]}
    assert shards.held.keys() >= {(await use(adapters, choose(folders[2]))).slot, kept.slot}


async def test_the_flags_name_adapters_that_no_request_could_reach(start, hub, tmp_path, shards):
    folders = [write_random(tmp_path / str(i), CONFIG, i) for i in range(4)]
    hub.add("org/private", folders[0], revision="v2", token="hf_servers")
    adapters = await start(
        slots=4,
        lora_adapters=("org/private@v2", f"short={folders[1]}"),
        preloaded_adapter_ids=(str(folders[2]),),
        adapter_id=str(folders[3]),
    )
    assert adapters.names() == ["org/private", "short", str(folders[2]), str(folders[3])]
    assert [(await use(adapters, choose(name))).slot for name in adapters.names()] == [0, 1, 2, 3]
    assert (await use(adapters, None)).slot == 3 and shards.loads == 4
    with pytest.raises(Fault, match="does not exist"):
        await start(lora_adapters=(f"gone={tmp_path}/gone",))
    with pytest.raises(Fault, match="id is taken"):
        await start(lora_adapters=(f"a={folders[0]}", f"a={folders[1]}"))
    with pytest.raises(Fault, match="id is empty"):
        await start(lora_adapters=(f"={folders[0]}",))


async def test_a_name_is_loaded_again_from_its_own_place(start, hub, tmp_path):
    old, new = (write_random(tmp_path / str(i), CONFIG, i) for i in range(2))
    hub.add("org/a", old)
    hub.add("org/a", old, revision="v1")
    adapters = await start(lora_adapters=("pinned=org/a@v1",))
    first = (await adapters.load("latest", "org/a")).digest
    hub.add("org/a", new)
    assert (await adapters.load("latest")).digest != first
    assert (await adapters.load("pinned")).digest == first
    assert (await adapters.load("latest", revision="v1")).digest == first


async def test_a_name_in_a_place_opened_for_adapters_never_means_the_base(start, root):
    adapters = await start(allow_adapters_from=("hub", "hub:org", "s3://bucket/team", str(root)))
    assert all(
        [await adapters.knows(each) for each in ("org/a", "s3://bucket/team/a", f"{root}/a")]
    )
    others = ("gpt-4o", "meta-llama/Llama-2-7b-hf", "/data/model", "/nul\0")
    assert not any([await adapters.knows(each) for each in others])


async def test_a_lookup_stops_when_its_last_caller_leaves(start, root, monkeypatch):
    adapters, started, stopped = await start(), threading.Event(), threading.Event()

    async def hang(*_, **__):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    monkeypatch.setattr(fetcher, "open_repo", hang)
    source = LoraSource(LocalFolder(root))
    first, second = (asyncio.create_task(adapters._cache.find(source)) for _ in range(2))
    assert await asyncio.to_thread(started.wait, 300)
    first.cancel()
    await asyncio.wait([first])
    assert not (stopped.is_set() or second.done())
    second.cancel()
    assert await asyncio.to_thread(stopped.wait, 300)


async def test_unloading_waits_for_the_requests_in_flight(start, tmp_path, shards):
    adapters, folder = await start(), write_random(tmp_path / "a", CONFIG)
    os.utime(folder / "adapter_model.safetensors", (1, 1))  # a rewrite may fall in the same tick
    await adapters.load("a", str(folder))
    old = await adapters.acquire(choose("a"))
    write_random(folder, CONFIG, seed=1)
    assert (await use(adapters, choose("a"))).digest == old.digest
    assert (await adapters.load("a")).digest != old.digest.hex()
    await adapters.unload("a")
    await asyncio.gather(*adapters._slots._tasks)
    assert list(shards.held) == [old.slot] and not adapters.describe()
    old.release()
    await asyncio.gather(*adapters._slots._tasks)
    assert not shards.held
    with pytest.raises(InvalidRequest, match="no adapter 'a'"):
        await adapters.unload("a")


async def test_each_callers_token_is_checked(start, hub, shards, tmp_path, monkeypatch):
    hub.add("org/theirs", write_random(tmp_path / "a", CONFIG), token="hf_theirs")
    hub.add("org/servers", tmp_path / "a", token="hf_servers")
    adapters = await start(mode="lorax", allow_adapters_from=())
    await use(adapters, choose("org/theirs", source=None, token="hf_theirs"))
    for name, token in [("org/theirs", None), ("org/theirs", "hf_other"), ("org/servers", None)]:
        with pytest.raises(RequestError, match="repo-not-found") as caught:
            await adapters.acquire(choose(name, source=None, token=token))
        assert "hf_" not in str(caught.value)
    monkeypatch.setattr(lora_cache, "FRESH_SECONDS", 0)
    hub.down = True
    await use(adapters, choose("org/theirs", source=None, token="hf_theirs"))
    with pytest.raises(RequestError, match="hub-unreachable"):
        await adapters.acquire(choose("org/theirs", source=None, token="hf_other"))
    hub.down, hub.repos["org/theirs"].token = False, "hf_renewed"
    with pytest.raises(RequestError, match="repo-not-found"):
        await adapters.acquire(choose("org/theirs", source=None, token="hf_theirs"))
    monkeypatch.setenv("LORAX_USE_GLOBAL_HF_TOKEN", "1")
    shards.held.clear()
    await use(await start(mode="lorax", allow_adapters_from=()), choose("org/servers", source=None))


def test_requests_reach_only_what_is_allowed(root, tmp_path, monkeypatch):
    monkeypatch.delenv("PREDIBASE_MODEL_BUCKET", raising=False)
    (root / "link").symlink_to(tmp_path)
    places = ("hub:org", "s3://bucket/team", str(root))
    trust = SourceAllowlist(
        Settings(allow_adapters_from=places, huggingface_hub_cache=f"{root}/c/cache")
    )
    for name, source in [("org/a", "hub"), ("bucket/team/a", "s3"), (f"{root}/a", "local")]:
        assert str(trust.admit(name, source)).endswith(name)
    local = [
        f"{root}/../x",
        f"{root}-2",
        f"{root}/link/x",
        f"{root}/c",
        f"{root}/c/cache/models--a",
    ]
    refused = [("org2/a", "hub"), ("bucket/team2/a", "s3"), ("s3://other/team/a", "hub")]
    for name, source in refused + [(name, "local") for name in local]:
        with pytest.raises(Forbidden, match="--allow-adapters-from"):
            trust.admit(name, source)
    with pytest.raises(Fault, match="bad-id"):
        trust.admit("s3://bucket/team/../other", "s3")
    with pytest.raises(InvalidRequest, match="pbase"):
        trust.admit("a", "pbase")


def test_by_default_only_what_a_lorax_command_line_names_is_open(tmp_path, monkeypatch):
    monkeypatch.setenv("PREDIBASE_MODEL_BUCKET", "bucket")
    monkeypatch.setenv("PREDIBASE_MODEL_FOLDER", "adapters")
    for name in ("HF_HUB_OFFLINE", "HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)

    def places(**flags):
        return SourceAllowlist(Settings(huggingface_hub_cache=str(tmp_path), **flags)).places

    assert places(adapter_source="s3") == ()
    assert places(mode="lorax") == ("hub",)
    assert places(mode="lorax", adapter_source="s3") == ("hub", "s3://bucket/adapters")
    assert places(mode="lorax", default_adapter_source="local") == ("hub", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert places(mode="lorax") == ()


def adding(name, *shape):
    return lambda old: old | {name: torch.zeros(shape)}


@pytest.mark.parametrize(
    ("config", "tensors", "reason"),
    [
        ({"peft_type": "IA3"}, None, "peft_type IA3"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights to 'pissa'"),
        ({"modules_to_save": ["lm_head"]}, None, "lists lm_head in modules_to_save"),
        ({"layer_replication": [[0, 1]]}, None, "sets layer_replication"),
        ({"alora_invocation_tokens": [5]}, None, "sets alora_invocation_tokens"),
        ({"target_parameters": ["experts.down_proj"]}, None, "sets target_parameters"),
        ({"trainable_token_indices": [5]}, None, "sets trainable_token_indices"),
        ({"r": "four"}, None, "Expected `int`"),
        ({"r": 300}, None, "--max-adapter-rank"),
        ({"r": 8}, None, r"of \[4, \d+\] for .* need \[8, \d+\]"),
        ({"use_dora": True}, None, "do not match its config"),
        ({"target_modules": ["wqkv"]}, None, "no LoRA weights"),
        ({"target_modules": "("}, None, "unusable pattern"),
        ({"alpha_pattern": {"(.|.|..)*[!?]": 1}}, None, "unusable pattern"),
        ({}, adding(A, 4, 65), r"\[4, 65\] for model.layers.0.mlp.up_proj"),
        ({}, adding(A.replace(".0.", ".7."), 4, 64), "no linear layer of this model"),
        ({}, adding(A.replace("mlp", "mlp.experts.0"), 4, 64), "routed experts"),
        ({}, adding("model.embed_tokens.lora_embedding_A", 4, 320), "lora_embedding_A"),
        ({}, adding(f"{LAYER}.input_layernorm.bias", 64), "trains model.layers.0.input_layernorm"),
    ],
)
async def test_what_is_not_supported_is_refused_by_name(
    start, root, shards, monkeypatch, config, tensors, reason
):
    if "alpha_pattern" in config:
        monkeypatch.setattr(peft_config, "_PATTERN_SECONDS", 0.1)
    rewrite(write_random(root, CONFIG), tensors, **config)
    with pytest.raises(RequestError, match=reason):
        await (await start()).acquire(choose(root))
    assert not shards.loads


async def test_missing_cut_and_oversized_adapters_say_so(start, root):
    adapters, folder = await start(), write_random(root / "secret-a", CONFIG)
    with pytest.raises(RequestError, match="was not found") as caught:
        await adapters.acquire(choose(root / "secret-b"))
    assert "secret-a" not in str(caught.value)
    with pytest.raises(RequestError, match=r"lacks adapter_config\.json") as caught:
        await adapters.acquire(choose(root))
    assert "secret-a" not in str(caught.value)
    with pytest.raises(RequestError, match="--max-adapter-bytes"):
        await (await start(max_adapter_bytes=1000)).acquire(choose(folder))
    with pytest.raises(RequestError, match="--adapter-memory-fraction"):
        await (await start(budget=1000)).acquire(choose(folder))
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(RequestError, match=r"adapter_model\.safetensors"):
        await adapters.acquire(choose(folder))


@pytest.mark.parametrize(
    ("merge", "reason"),
    [
        ({"weights": (1,)}, "`weights` for each id"),
        ({"strategy": "svd"}, "merge_strategy 'svd'"),
        ({"strategy": "ties"}, "density"),
        ({"majority_sign_method": "most"}, "majority_sign_method"),
        ({}, "one rank"),
    ],
)
async def test_a_merge_that_cannot_be_made_is_invalid(start, root, merge, reason):
    folders = [write_random(root / str(rank), CONFIG, rank=rank) for rank in (2, 4)]
    choice = choose(*folders, merge=LoraMerge(**{"weights": (1, 1)} | merge))
    with pytest.raises(InvalidRequest, match=reason):
        await (await start()).acquire(choice)


def with_template(folder, text):
    write_random(folder, CONFIG)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": text}))
    return folder


async def source_of(adapters, request):
    template = await adapters.chat_template(request)
    return template and template.source


async def test_an_adapter_has_its_own_template_unless_the_operator_gave_one(start, root):
    one, same, other = (with_template(root / name, name[0]) for name in ("a1", "a2", "b"))
    damaged = with_template(root / "damaged", 7)
    adapters = await start()
    assert await source_of(adapters, choose(one)) == "a"
    assert await source_of(adapters, choose(damaged)) is await source_of(adapters, None) is None
    merge = LoraMerge(weights=(1, 1))
    assert await source_of(adapters, choose(one, same, merge=merge)) == "a"
    assert await source_of(adapters, choose(one, other, merge=merge)) is None
    assert await source_of(await start(chat_template="{{ messages }}"), choose(one)) is None
    assert await source_of(await start(adapter_id=str(one)), None) == "a"
    merged = await start(adapter_id=str(other), merge_adapter_weights=True)
    assert await source_of(merged, None) == "b"


async def test_a_template_that_anyone_could_publish_is_not_run(start, hub, tmp_path, caplog):
    hub.add("org/a", with_template(tmp_path / "a", "own"))
    request = choose("org/a", source="hub")
    assert await source_of(await start(allow_adapters_from=("hub",)), request) is None
    assert "'org/a' use the base model's template" in caplog.text
    assert await source_of(await start(allow_adapters_from=("hub:org",)), request) == "own"
