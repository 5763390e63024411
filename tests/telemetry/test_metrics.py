import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tgi_py.telemetry.metrics import Metrics

TGI_NAMES = {
    "counter": """request_count request_success request_failure batch_inference_count
        batch_inference_success batch_inference_failure batch_concat""",
    "gauge": "queue_size batch_current_size batch_current_max_tokens batch_max_total_tokens",
    "histogram": """request_duration request_validation_duration request_queue_duration
        request_inference_duration request_mean_time_per_token_duration batch_inference_duration
        batch_forward_duration batch_decode_duration batch_filter_duration batch_concat_duration
        request_input_length request_generated_tokens request_max_new_tokens batch_next_size
        request_skipped_tokens""",
}


def test_every_name_of_tgi_is_there_with_its_type():
    text = Metrics("tgi", 100, 200).render()
    for kind, names in TGI_NAMES.items():
        for name in names.split():
            assert f"# TYPE tgi_{name} {kind}\n" in text
    assert "\ntgi_request_count 0\n" in text  # and no `_total`


def test_lorax_has_its_own_names():
    metrics = Metrics("lorax", 100, 200)
    metrics.queue_size.track(lambda: 3)
    assert "\nlorax_queue_length 3\n" in metrics.render()
    assert "tgi_" not in metrics.render()
    assert metrics.as_json()["lorax_queue_length"]["data"][0]["value"] == 3


def test_prometheus_reads_what_was_observed():
    metrics = Metrics("tgi", 1000, 2000)
    metrics.request_input_length.observe(10)
    metrics.request_input_length.observe(11, times=2)
    metrics.batch_forward_duration.observe(1e6, "decode")
    families = {each.name: each for each in text_string_to_metric_families(metrics.render())}

    lengths = [
        (sample.labels, sample.value) for sample in families["tgi_request_input_length"].samples
    ]
    assert lengths[:2] == [({"le": "10"}, 1), ({"le": "20"}, 3)]
    assert lengths[100:] == [({"le": "+Inf"}, 3), ({}, 32), ({}, 3)]
    *buckets, _, _ = [
        sample
        for sample in families["tgi_batch_forward_duration"].samples
        if sample.labels["method"] == "decode"
    ]
    assert [sample.value for sample in buckets] == [0] * 35 + [1]
    assert float(buckets[0].labels["le"]) == pytest.approx(0.00015)


def test_the_page_lists_every_metric():
    page = (Path(__file__).parents[2] / "docs" / "observability.md").read_text()
    for name, _ in Metrics("tgi", 1, 2).instruments():
        assert re.search(f"`{name.removeprefix('tgi_')}[`{{]", page), name
