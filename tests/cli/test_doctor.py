"""What `doctor` says that a model's caches take, and the keys of its `--json`."""

import json

import pytest

from tests.support.random_llama import llama, write_model
from tests.support.server import ROOT
from tgi_py.cli.doctor import doctor
from tgi_py.cli.doctor_report import DoctorReport
from tgi_py.settings import Settings

BASE = llama(64, 128, 2, 4, 2, 256, head_dim=16)
WINDOWED = BASE | {"model_type": "gemma2", "sliding_window": 1024, "tie_word_embeddings": True}
# Its convolution keeps 2 earlier inputs and a short row of 8, each of 64 floats.
HYBRID = BASE | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}


@pytest.mark.parametrize(
    ("config", "line", "windows"),
    [
        (BASE, "512 bytes a token\n", {}),
        (WINDOWED, "256 bytes a token, plus 256 bytes for each of a sequence's", {"1024": 256}),
        (HYBRID, "256 bytes a token, plus 2.6 kB of recurrent state a sequence\n", {}),
    ],
)
def test_it_reports_tokens_windows_and_states(tmp_path, capsys, config, line, windows):
    settings = Settings(model_id=str(write_model(tmp_path, config)), device="cpu", dtype="float32")
    assert doctor(settings) == 0
    assert f"Cache    {line}" in capsys.readouterr().out
    doctor(settings, as_json=True)
    assert json.loads(capsys.readouterr().out)["window_bytes_per_token"] == windows


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs/weights.md").read_text()
    assert [key for key in DoctorReport.__struct_fields__ if f"`{key}`" not in manual] == []
