"""LoRA on encoders and classifiers, against PEFT."""

import pytest
import torch

from tests.support.adapters import choose, load_adapters, make_adapter
from tests.support.runner import Driver
from tests.support.tiny_encoders import SEQUENCE, TOKEN, make_model, pool, prompts, run_oracle
from tgi_py.errors import RequestError

TASKS = {"AutoModel": "FEATURE_EXTRACTION", SEQUENCE: "SEQ_CLS", TOKEN: "TOKEN_CLS"}
TEXTS = prompts(12, 30, 5, 9)


def exact(folder, **flags):
    """On the reference back end, with the adapters that lie beside the model allowed."""
    allowed = (str(folder.parent),)
    return Driver(
        folder, kernels="reference", dtype="float32", allow_adapters_from=allowed, **flags
    )


def assert_serves(driver, folders, oracles, tolerance=1e-4):
    """One batch, in which each text has the next adapter of `folders`, or none for None."""
    slots = load_adapters(driver, [folder and choose(folder) for folder in folders])
    results = pool(driver, TEXTS[: len(slots)], adapter_slots=slots)
    for ids, result, oracle in zip(TEXTS, results, oracles, strict=False):
        expected = run_oracle(oracle, ids)
        expected = expected.mean(0) if driver.load.spec.task.kind == "embed" else expected
        torch.testing.assert_close(result, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("family", "auto_class", "options"),
    [
        ("bert", "AutoModel", {}),  # whose pooler has LoRA weights too, and is not run
        ("mpnet", "AutoModel", {"use_dora": True}),
        ("bert", SEQUENCE, {"target_modules": ["query", "value", "dense"]}),
        ("distilbert", SEQUENCE, {"target_modules": ["q_lin", "v_lin"]}),
        ("roberta", SEQUENCE, {"target_modules": ["query", "key"]}),
        ("modernbert", TOKEN, {"target_modules": ["Wqkv", "Wi", "Wo"]}),
        ("llama", SEQUENCE, {"target_modules": ["q_proj"]}),
    ],
)
def test_adapters_and_their_classifiers_share_a_batch(tmp_path, family, auto_class, options):
    folder, base = make_model(tmp_path / "base", family, auto_class)
    one, two = tmp_path / "one", tmp_path / "two"
    first, second = (
        make_adapter(path, base, seed, task_type=TASKS[auto_class], **options)
        for seed, path in enumerate((one, two))
    )
    assert_serves(exact(folder), [one, None, two, one], [first, base, second, first])


def test_on_the_cpu_kernels_and_merged(tmp_path):
    folder, base = make_model(tmp_path / "base", "distilbert", SEQUENCE)
    adapter, options = tmp_path / "adapter", {"task_type": "SEQ_CLS", "target_modules": ["q_lin"]}
    oracle = make_adapter(adapter, base, **options)
    assert_serves(
        Driver(folder, max_adapter_rank=8, allow_adapters_from=(str(tmp_path),)),
        [adapter, None],
        [oracle, base],
        5e-3,
    )
    flags = {"adapter_id": str(adapter), "adapter_source": "local", "merge_adapter_weights": True}
    (logits,) = pool(exact(folder, **flags), TEXTS[:1])
    torch.testing.assert_close(logits, run_oracle(oracle, TEXTS[0]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "base_class"),
    [("bert", "AutoModel"), ("roberta", "AutoModelForMaskedLM"), ("distilbert", SEQUENCE)],
)
def test_the_default_adapter_brings_a_classifier_that_the_model_lacks(tmp_path, family, base_class):
    from transformers import AutoModelForSequenceClassification

    folder, _ = make_model(tmp_path / "base", family, base_class)
    base = AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=5, ignore_mismatched_sizes=True
    )
    paths, targets = [tmp_path / "one", tmp_path / "two"], ["query", "q_lin"]
    oracles = [
        make_adapter(path, base, seed, task_type="SEQ_CLS", target_modules=targets)
        for seed, path in enumerate(paths)
    ]
    driver = exact(folder, adapter_id=str(paths[0]), adapter_source="local")
    assert len(driver.load.spec.task.labels) == 5
    assert_serves(driver, paths, oracles)
    with pytest.raises(RequestError, match="as --adapter-id"):
        load_adapters(exact(folder), [choose(paths[1])])
