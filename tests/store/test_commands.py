"""`serve`, `download` and `doctor` as people run them."""

import json
import shutil

import pytest
import torch

from tests.store.starting import (
    REPO,
    REPO_FOLDER,
    WEIGHTS,
    assert_starts,
    hub_cache,
    make_read_only,
    settings_for,
    snapshot_of,
    split,
    start,
    state_of,
    take_weights,
    unprivileged,
    zero_some,
)
from tests.support.caps import kill_shard
from tests.support.fake_shard import Fake
from tests.support.notations import trl_template
from tests.support.proxy import proxy_to
from tests.support.server import Command, Server, free_port, serve, wait_for
from tests.support.tiny import load_oracle
from tgi_py.cli.doctor import doctor
from tgi_py.cli.download import download
from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.system import devices

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}


def examine(capsys, model_id, deep=False, **flags):
    status = doctor(settings_for(model_id, **flags), deep=deep, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert status == (not report["ok"]) == bool(report["faults"])
    return report


def codes(report):
    return sorted(fault["code"] for fault in report["faults"])


def assert_generates_like(server, folder):
    parameters = {"max_new_tokens": 1, "decoder_input_details": True}
    details = server.post("/generate", {"inputs": "Hello", "parameters": parameters}).json[
        "details"
    ]
    ids = torch.tensor([[token["id"] for token in details["prefill"]]])
    best = load_oracle(folder)(ids).logits[0, -1].log_softmax(-1).max(-1)
    assert details["tokens"][0]["id"] == best.indices
    assert details["tokens"][0]["logprob"] == pytest.approx(best.values.item(), abs=0.05)


@pytest.mark.parametrize("flags", [(), ("--no-cache",)], ids=str)
def test_serve_from_s3_over_a_bad_link(s3, bucket, large, flags):
    s3.upload(large, bucket, "name")
    with (
        proxy_to(s3.url, mishaps=["cut", "cut"], rate=100e6) as proxy,
        serve(f"s3://{bucket}/name", *flags, env={"AWS_ENDPOINT_URL": proxy.url}) as server,
    ):
        assert_generates_like(server, large)
        assert "Ready in" in server.log and "Traceback" not in server.log


def test_an_object_replaced_under_no_cache_ends_the_server_at_its_next_restart(s3, bucket, tiny):
    s3.upload(tiny, bucket, "name")
    with serve(f"s3://{bucket}/name", "--no-cache", fake=Fake()) as server:
        kill_shard(server)  # with the object as it was, the server carries on
        s3.put(bucket, f"name/{WEIGHTS}", (tiny / WEIGHTS).read_bytes()[:-4] + b"news")
        server.shards()[0].kill()
        assert server.wait() == 1
    assert f"s3://{bucket}/name/{WEIGHTS} has been replaced or deleted since" in server.log
    assert "[weights-changed]" in server.log and "Traceback" not in server.log


@pytest.mark.slow
def test_another_host_does_not_load_a_newer_upload_at_a_restart(s3, bucket, tiny):
    s3.upload(tiny, bucket)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port() - 1, "WORLD_SIZE": 2}
    env |= {"SHARD_SECRET": "open sesame"}
    with (
        Command("shard", "--num-shard", 1, fake=Fake(), env=env | {"RANK": 1}),
        serve(f"s3://{bucket}", "--num-shard", 1, fake=Fake(), env=env) as server,
    ):
        s3.put(bucket, WEIGHTS, (tiny / WEIGHTS).read_bytes()[:-4] + b"news")
        server.shards()[0].kill()
        wait_for(lambda: server.process.poll() or "The shards are back" in server.log)
        assert server.process.poll() == 1
    assert f"{WEIGHTS} has been replaced in S3 since the server loaded it" in server.log


def test_serve_a_synced_read_only_cache_offline_with_no_home_and_chat(hub, tiny, tmp_path):
    hub.add(REPO, tiny)
    volume = tmp_path / "volume"
    shutil.copytree(hub_cache(hub, tmp_path / "theirs"), volume / "hub" / REPO_FOLDER)
    make_read_only(volume)
    for tree in volume.glob("hub/*/trees/*"):
        tree.chmod(0)  # as another user's is
    before = state_of(volume)
    env = {"HF_HOME": volume, "HOME": volume, "HF_HUB_CACHE": None, "HF_HUB_OFFLINE": 1}
    # The reference kernels, since this home holds no compiled ones.
    with serve(REPO, "--kernels", "reference", env=env, prefix=unprivileged()) as server:
        assert_generates_like(server, tiny)
        assert server.post("/v1/chat/completions", CHAT).json["usage"]["prompt_tokens"] > 10
    assert state_of(volume) == before and hub.requests == []


def test_a_download_that_fails_under_a_waiting_shard_ends_the_server(hub, large):
    hub.add(REPO, large)
    hub.served[WEIGHTS] = (large / WEIGHTS).read_bytes()[:-4] + b"oops"
    with Server(REPO) as server:
        assert server.wait() == 1
        assert "[hash-mismatch]" in server.log and "Traceback" not in server.log


def test_download_needs_no_gpu_and_no_torch_and_passes_a_read_only_cache(
    hub, tiny, cache, tmp_path
):
    hub.add(REPO, tiny)
    cache.mkdir(0o555)
    env = {"CUDA_VISIBLE_DEVICES": "nonsense", "PYTHONPROFILEIMPORTTIME": 1}
    env["XDG_CACHE_HOME"] = tmp_path / "own"
    with Command("download", "--model-id", REPO, env=env, prefix=unprivileged()) as command:
        assert command.wait() == 0
    imported = {line.split()[-1] for line in command.log.splitlines() if "import time" in line}
    assert "huggingface_hub" in imported and not imported & {"torch", "aioboto3"}
    assert f"{cache} is read-only, so new files go to {tmp_path}/own" in command.log
    assert_starts(tmp_path / "own", tiny)


def test_download_refuses_to_keep_nothing(hub, tiny, cache, monkeypatch):
    hub.add(REPO, tiny)
    with pytest.raises(Fault, match="flags-conflict"):
        download(settings_for(REPO, no_cache=True))
    cache.write_text("a file in the way")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    with pytest.raises(Fault, match="cache-unwritable"):
        download(settings_for(REPO))


def test_doctor_reports_a_sound_model_from_its_headers_alone(
    s3, bucket, large, cache, capsys, monkeypatch
):
    s3.upload(large, bucket)
    with proxy_to(s3.url) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        report = examine(capsys, f"s3://{bucket}")
    assert report["ok"] and (report["layout"], report["family"]) == ("flat folder", "llama")
    assert report["download_bytes"] == (large / WEIGHTS).stat().st_size
    assert report["weight_bytes"] < report["memory_needed"] < report["memory_available"]
    assert report["device"].startswith("CPU")
    assert proxy.sent < 500_000 and not cache.exists()


def test_doctor_gives_every_fault_at_once(folder):
    first, second, third = sorted(set(split(folder).values()))
    (folder / first).write_text("<html>Bad gateway</html>")
    (folder / second).write_bytes((folder / second).read_bytes()[:-9])
    (folder / third).unlink()
    (folder / "generation_config.json").write_text("{,}")
    (folder / "tokenizer.json").write_text("{}")
    with Command("doctor", "--model-id", folder) as command:
        assert command.wait() == 1
    for code in ("error-page", "wrong-size", "file-missing", "bad-json", "tokenizer-unreadable"):
        assert f"Fault [{code}]" in command.log
    assert command.log.count("Remedy: ") == 5 and "5 faults found" in command.log


def test_doctor_reports_unexpected_tensors_and_a_missing_gpu(folder, capsys, monkeypatch):
    monkeypatch.setattr(
        devices, "find_gpus", lambda: devices.GpuInventory((), Fault("no-gpu", "No", "add"))
    )
    torch.save(take_weights(folder) | {"odd": torch.ones(1)}, folder / "pytorch_model.bin")
    assert doctor(Settings(model_id=str(folder), device="cuda")) == 1
    output = capsys.readouterr().out
    assert "Fault [no-gpu]" in output and "skipped: odd" in output


def test_doctor_warns_of_a_chat_template_that_fails(folder, capsys):
    assert examine(capsys, folder)["warnings"] == []
    (folder / "chat_template.jinja").write_text("Hi\n{% if %}")
    report = examine(capsys, folder)
    assert report["ok"] and "template is broken at line 2" in report["warnings"][0]
    (folder / "chat_template.jinja").write_text("./templates/chatml.jinja")
    assert "leaves out the user's message" in examine(capsys, folder)["warnings"][0]


def test_doctor_says_how_the_model_writes_calls_and_reasoning(folder, capsys):
    (folder / "chat_template.jinja").write_text(trl_template("qwen3"))
    assert doctor(Settings(model_id=str(folder))) == 0
    [line] = (line for line in capsys.readouterr().out.splitlines() if "Tool calls" in line)
    assert '(from the chat template): <tool_call> {"name": "NAME"' in line
    assert line.endswith("Reasoning: <think> ... </think>")


def test_doctor_refuses_the_devices_that_a_shard_would(folder, capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert codes(examine(capsys, folder, kernels="triton")) == ["triton-without-gpu"]
    one = devices.GpuInventory((devices.Gpu("A10", 24 << 30, (8, 6)),))
    monkeypatch.setattr(devices, "find_gpus", lambda: one)
    assert doctor(Settings(model_id=str(folder), num_shard=2)) == 1
    assert "Fault [too-few-gpus]" in capsys.readouterr().out


def test_only_deep_finds_damage_inside_a_file(hub, tiny, cache, capsys):
    hub.add(REPO, tiny)
    assert examine(capsys, REPO, deep=True)["ok"]
    start(REPO)
    zero_some(snapshot_of(cache / REPO_FOLDER) / WEIGHTS)
    for model_id in (REPO, cache / REPO_FOLDER):
        assert examine(capsys, model_id)["ok"]
        assert codes(examine(capsys, model_id, deep=True)) == ["hash-mismatch"]
    assert "No hash is on record" in examine(capsys, tiny, deep=True)["warnings"][0]


def test_doctor_checks_and_download_fetches_the_adapters_that_flags_name(
    hub, tiny, tmp_path, capsys
):
    (folder := tmp_path / "adapter").mkdir()
    (folder / "adapter_config.json").write_text('{"r": 2}')
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {
        f"{module}.lora_A.weight": torch.ones(2, 99),
        f"{module}.lora_B.weight": torch.ones(64, 2),
    }
    torch.save(factors, folder / "adapter_model.bin")
    hub.add("org/misfit", folder, revision="v1")
    report = examine(capsys, tiny, lora_adapters=("org/misfit@v1", "org/absent"))
    assert len(report["faults"]) == 2 and "repo-not-found" in codes(report)
    assert "q_proj" in report["faults"][1]["found"]
    assert report["download_bytes"] == (folder / "adapter_model.bin").stat().st_size
    download(settings_for(tiny, adapter_id="org/misfit@v1"))
    assert list(tmp_path.glob("cache/models--org--misfit/snapshots/*/adapter_model.bin"))
