from itertools import pairwise

import pytest

from tgi_py.cli import main
from tgi_py.cli.launch import read_launch, sagemaker_variables
from tgi_py.cli.parser import Parser
from tgi_py.errors import Fault
from tgi_py.library.flags import read_keywords
from tgi_py.settings import Settings
from tgi_py.settings.flags import FLAGS, GROUPS, FlagReader
from tgi_py.settings.notices import ineffective_flags, unread_flags

# Every flag of the two launchers that is not refused, each with a value that they take.
TGI = """--model-id m --revision r --validation-workers 2 --sharded true --num-shard 2
    --quantize eetq --speculate 2 --dtype float16 --kv-cache-dtype fp8_e5m2 --trust-remote-code
    --max-concurrent-requests 9 --max-best-of 3 --max-stop-sequences 6 --max-top-n-tokens 7
    --max-input-tokens 99 --max-input-length 99 --max-total-tokens 100 --waiting-served-ratio 1.2
    --max-batch-prefill-tokens 50 --max-batch-total-tokens 200 --max-waiting-tokens 20
    --max-batch-size 8 --cuda-graphs 1,2 --hostname ::1 -p 80 --prometheus-port 9000
    --shard-uds-path /tmp/s --master-addr h --master-port 1234 --huggingface-hub-cache /c
    --weights-cache-override /w --disable-custom-kernels --cuda-memory-fraction 0.5
    --rope-scaling dynamic --rope-factor 2 --json-output --otlp-endpoint c:4317
    --otlp-service-name n --cors-allow-origin a --cors-allow-origin b --api-key k
    --watermark-gamma 0.25 --watermark-delta 3 --tokenizer-config-path t.json
    --disable-grammar-support -e --max-client-batch-size 5 --lora-adapters a=/p,b@v
    --usage-stats off --payload-limit 5000000000 --enable-prefill-logprobs -g 5
    --disable-usage-stats --disable-crash-reports --enable-cuda-graphs"""
LORAX = """--adapter-id a --source s3 --adapter-source local --default-adapter-source s3
    --preloaded-adapter-ids a --preloaded-adapter-ids b --preloaded-adapter-source hub
    --merge-adapter-weights --max-active-adapters 8 --adapter-memory-fraction 0.2
    --prefix-caching false --download-only --cors-allow-header h --cors-allow-method GET
    --cors-allow-credentials true --cors-expose-header x --compile --compile-max-batch-size 8
    --compile-max-rank 8 --compile-batch-size 8 --eager --eager-prefill true --chunked-prefill true
    --backend fa2 --disable-sgmv --memory-wiggle-room 0.9 --adapter-cycle-time-s 2
    --speculative-tokens 2 --speculation-max-batch-size 32"""


def read(line):
    parser = Parser("tgi-py serve", "", "")
    parser.add_flags(GROUPS)
    return parser.read(line.split())


def launch(line="", mode="tgi", **variables):
    return read_launch(read(line), variables, mode)


def test_every_setting_has_a_flag():
    assert set(Settings.__struct_fields__) <= {flag.field for flag in FLAGS}


def test_nothing_given_is_the_defaults():
    assert (launch().settings, launch().notices) == (Settings(), [])


@pytest.mark.parametrize("line", [TGI, LORAX])
def test_each_flag_of_a_launcher_changes_a_setting_or_gets_a_notice(line):
    found = launch(line)
    acted_on = {"--sharded", "--max-input-length", "--download-only"}
    for name in {word for word in line.split() if word.startswith("--")} - acted_on:
        field = name[2:].replace("-", "_")
        changed = getattr(found.settings, field, None) != getattr(Settings(), field, None)
        noticed = any(notice.startswith(f"{name} has no effect: ") for notice in found.notices)
        assert changed != noticed, name


def test_variables_do_what_flags_do():
    words = [*TGI.split(), "--"]
    variables = {
        word[2:].replace("-", "_").upper(): "true" if following.startswith("-") else following
        for word, following in pairwise(words)
        if word.startswith("--")
    }
    variables |= {"PORT": "80", "GRACEFUL_TERMINATION_TIMEOUT": "5", "CORS_ALLOW_ORIGIN": "a,b"}
    assert launch(**variables).settings == launch(TGI).settings
    assert len(launch(**variables).notices) == len(launch(TGI).notices)


@pytest.mark.parametrize(
    ("line", "variables", "field", "value"),
    [
        ("--port 1", {"PORT": "2"}, "port", 1),
        ("--max-input-length 5", {"MAX_INPUT_TOKENS": "6"}, "max_input_tokens", 5),
        ("", {"QUANTIZE": ""}, "quantize", None),
        ("", {"HOSTNAME": "4f2a9c1b7e3d"}, "hostname", "0.0.0.0"),
        ("", {"HOSTNAME": "127.0.0.1"}, "hostname", "127.0.0.1"),
        ("", {"GRPC_PORT": "tcp://10.0.0.7:50051"}, "grpc_port", None),
        ("", {"PORT": "80", "AIP_HTTP_PORT": "7080"}, "port", 7080),
        ("", {"MODE": "production", "ENV": "production"}, "mode", "tgi"),
        ("", {"LOG_LEVEL": "WARN,text_generation_router=debug"}, "log_level", "warn"),
        ("", {"PREFIX_CACHING": "0"}, "prefix_caching", False),
        ("", {"NGROK": "false"}, "port", 3000),
        ("--dtype b-float16", {}, "dtype", "bfloat16"),
        ("--cuda-graphs 0", {}, "cuda_graphs", ()),
        ("--sharded false", {}, "num_shard", 1),
        ("--quantize fp8-kv", {}, "kv_cache_dtype", "fp8_e4m3fn"),
        ("--mode lorax", {}, "max_concurrent_requests", 1024),
    ],
)
def test_values_are_read_as_their_users_mean_them(line, variables, field, value):
    assert getattr(launch(line, **variables).settings, field) == value


VLLM = """--model m --host ::1 --max-model-len 32K -tp 2 --gpu-memory-utilization 0.9 -q awq_marlin
    --dtype half --kv-cache-dtype fp8_e4m3 --max-num-seqs 8 --max-num-batched-tokens 2k
    --no-enable-prefix-caching --enforce-eager --download-dir /c --max-logprobs 7 --max-loras 3
    --lora-modules a=/p b=/q --max-lora-rank 16 --served-model-name x y --generation-config vllm
    --allowed-origins ["https://a.example"] --otlp-traces-endpoint c:4317"""
OURS = """--model-id m --hostname ::1 --max-total-tokens 32768 --num-shard 2 --quantize awq
    --cuda-memory-fraction 0.9 --dtype float16 --kv-cache-dtype fp8_e4m3fn --max-batch-size 8
    --max-batch-prefill-tokens 2000 --prefix-caching false --cuda-graphs 0 --max-top-n-tokens 7
    --huggingface-hub-cache /c --max-active-adapters 3 --lora-adapters a=/p,b=/q --mode openai
    --max-adapter-rank 16 --served-model-name x,y --generation-config none
    --cors-allow-origin https://a.example --otlp-endpoint c:4317"""


def test_vllms_spellings_give_the_same_settings():
    assert (launch(VLLM).settings, launch(VLLM).notices) == (launch(OURS).settings, [])
    assert launch("--dtype auto --max-model-len -1 --enable-prefix-caching").settings == Settings()


def test_vllms_flags_that_are_not_needed_get_a_notice_and_have_no_variable():
    found = launch("--enable-auto-tool-choice --tool-call-parser hermes", SEED="1")
    assert [notice.split()[0] for notice in found.notices] == [
        "--enable-auto-tool-choice",
        "--tool-call-parser",
    ]


def test_vllms_spellings_are_keywords_of_the_library():
    given = {"max_model_len": 99, "dtype": "auto", "enable_prefix_caching": False}
    settings = read_keywords(given | {"tensor_parallel_size": 1, "enforce_eager": False}).settings
    ours = "--max-total-tokens 99 --prefix-caching false --num-shard 1 --log-level warn"
    assert settings == launch(ours, mode="openai").settings
    with pytest.raises(Fault, match="max_model_len and max_total_tokens are one setting"):
        read_keywords(given | {"max_total_tokens": 5})


@pytest.mark.parametrize(
    ("line", "variables", "model", "mode"),
    [
        ("m", {"MODEL_ID": "other"}, "m", "openai"),
        ("--port 1 m --served-model-name x y", {}, "m", "openai"),
        ("m --mode tgi", {}, "m", "tgi"),
        ("m", {"TGI_MODE": "lorax"}, "m", "lorax"),
        ("--model-id m", {}, "m", "tgi"),
        ("", {"MODEL_ID": "m"}, "m", "tgi"),
        ("serve", {"HF_MODEL_ID": "m"}, "m", "tgi"),
    ],
)
def test_the_model_as_an_argument_selects_the_openai_mode(
    monkeypatch, line, variables, model, mode
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(main.logs, "configure", lambda settings: None)
    monkeypatch.setattr("tgi_py.cli.serve.serve", lambda settings: settings)
    settings = main._dispatch(["serve", *line.split()])()
    assert (settings.model_id, settings.mode) == (model, mode)
    assert (settings.max_best_of >= 8) == (mode == "openai")


def test_the_model_cannot_be_named_twice():
    with pytest.raises(Fault, match="The argument 'a' and --model-id both name the model"):
        main._dispatch(["serve", "a", "--model-id", "b"])


def test_lorax_has_its_defaults():
    settings = launch("--max-concurrent-requests 5", mode="lorax").settings
    assert (settings.otlp_service_name, settings.max_concurrent_requests) == ("lorax.router", 5)


def test_sagemakers_variables():
    variables = {"HF_MODEL_ID": "m", "HF_MODEL_REVISION": "r", "SM_NUM_GPUS": "4", "PORT": "80"}
    variables |= {"HF_MODEL_QUANTIZE": "awq", "HF_MODEL_TRUST_REMOTE_CODE": "True"}
    assert launch(**sagemaker_variables(variables)).settings == Settings(
        model_id="m",
        revision="r",
        num_shard=4,
        quantize="awq",
        trust_remote_code=True,
        port=8080,
        graceful_termination_timeout=20,
    )
    variables["GRACEFUL_TERMINATION_TIMEOUT"] = "5"
    assert launch(**sagemaker_variables(variables)).settings.graceful_termination_timeout == 5
    with pytest.raises(Fault, match="HF_MODEL_ID is not set"):
        sagemaker_variables({})


def test_vertexs_model_is_served_or_refused_but_never_swapped_for_the_default():
    assert launch(AIP_STORAGE_URI="/models/m").settings.model_id == "/models/m"
    assert launch(AIP_STORAGE_URI="").settings == Settings()  # as it is with no artifacts
    with pytest.raises(Fault, match=r"gs://bucket/m.*MODEL_ID.*vertex-storage"):
        launch(AIP_STORAGE_URI="gs://bucket/m")
    named = launch(AIP_STORAGE_URI="gs://bucket/m", MODEL_ID="org/name")
    assert named.settings.model_id == "org/name"
    assert any("AIP_STORAGE_URI has no effect" in notice for notice in named.notices)


def test_an_idle_variable_gets_a_notice():
    (notice,) = launch(ATTENTION="flashinfer").notices
    assert notice.startswith("ATTENTION has no effect")


@pytest.mark.parametrize(
    ("line", "lacks", "idle"),
    [
        ("--cuda-graphs 1 --cuda-memory-fraction 0.5 --shard-secret s --otlp-endpoint c", {}, ""),
        ("--cuda-memory-fraction 0.5", {"gpu": False}, "--cuda-memory-fraction"),
        ("--cuda-graphs 1 --kernels reference", {}, "--cuda-graphs"),
        ("--rank 1", {}, "--rank"),
        ("--world-size 1 --master-port 5", {"other_hosts": False}, "--world-size --master-port"),
        ("--preloaded-adapter-source s3", {}, "--preloaded-adapter-source"),
        ("--preloaded-adapter-source s3 --preloaded-adapter-ids a", {}, ""),
        ("--allow-adapters-from hub", {"adapters": False}, "--allow-adapters-from"),
        ("--otlp-service-name n", {"traces": False}, "--otlp-service-name"),
        ("--mode lorax", {"traces": False, "adapters": False, "other_hosts": False}, ""),
    ],
)
def test_a_flag_that_this_server_cannot_use_gets_a_notice(line, lacks, idle):
    has = {"gpu": True, "other_hosts": True, "adapters": True, "traces": True}
    notices = ineffective_flags(launch(line).settings, **has | lacks)
    assert [notice.split()[0] for notice in notices] == idle.split()


@pytest.mark.parametrize(
    ("command", "idle"),
    [
        ("download", "--dtype --rank --port"),
        ("convert", "--dtype --rank --adapter-id --port"),
        ("offline", "--port"),
        ("shard", "--revision --dtype --adapter-id --port"),
    ],
)
def test_a_flag_that_this_command_does_not_read_gets_a_notice(command, idle):
    words = read("--revision r --dtype fp16 --rank 1 -p 80 --adapter-id a --log-level warn")
    given = [name for name, value in words.items() if value]
    named = [notice.split()[0] for notice in unread_flags(FlagReader[command.upper()], given)]
    assert named == idle.split()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-totl-tokens 5", "no flag --max-totl-tokens: try --max-total-tokens"),
        ("--model_id=m", "no flag --model_id: try --model-id"),
        ("gpt2", "did not expect the word 'gpt2'"),
        ("--served-model-name x m", "put the model before the flags"),
        ("--served-model-name a --lora-adapters a=/p", "both have the name a"),
        ("--max-model-len 8 --max-total-tokens 9", "are one setting"),
        ("--port", "expected one argument"),
        ("--port 65536", "--port cannot be '65536': use a whole number from 0 to 65535"),
        ("--max-best-of 0", "from 1"),
        ("--cuda-memory-fraction nan", "above 0 and at most 1"),
        ("--quantize bitsandbytes-nf", "did you mean bitsandbytes-nf4"),
        ("--quantize hqq-4bit", "no kernels for HQQ"),
        ("--adapter-source pbase", "hosted service"),
        ("--s3-mirror bucket", "use s3://bucket"),
        ("--huggingface-hub-cache s3://bucket", "name a folder on this machine"),
        ("--otlp-endpoint ftp://c", "use an address"),
        ("--ngrok", "--ngrok is refused"),
        ("--max-input-tokens 8 --max-total-tokens 8", "8 is not less than --max-total-tokens 8"),
        ("--max-total-tokens 9 --max-batch-total-tokens 8", "9 is more than"),
        ("--max-input-tokens 8 --max-input-length 9", "are one setting"),
        ("--sharded false --num-shard 2", "--sharded false contradicts --num-shard 2"),
        ("--quantize fp8-kv --kv-cache-dtype int8", "contradicts --kv-cache-dtype int8"),
        ("--sharded true --device cpu", "fewer than two GPUs"),
        ("--port x --max-best-of x", "(?s)--max-best-of.*--port"),
    ],
)
def test_a_mistake_is_refused_in_a_sentence(line, message):
    with pytest.raises(Fault, match=message):
        launch(line)


@pytest.mark.parametrize(
    "line", ["--api-kye=hush", "--predibase-api-token hush", "--api-key hush --admin-key hush"]
)
def test_a_refusal_repeats_no_secret(line):
    with pytest.raises(Fault) as raised:
        launch(line)
    assert "hush" not in str(raised.value)
