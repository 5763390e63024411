import json
import math
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from string import Template
from urllib.parse import urlencode
from urllib.request import urlopen

import promql_parser
import pytest

from tests.support.fake_shard import Fake
from tests.support.server import free_port, serve, wait_for
from tgi_py.telemetry.metrics import Metrics

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy" / "grafana.json").read_text())


def queries(mode):
    values = {"prefix": mode, "job": ".*", "__rate_interval": "1m"}
    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    return [Template(target["expr"]).substitute(values) for target in targets]


def nodes(expression):
    yield expression
    below = [getattr(expression, name, None) for name in ("expr", "lhs", "rhs", "vector_selector")]
    for child in filter(None, [*below, *getattr(expression, "args", ())]):
        yield from nodes(child)


@pytest.mark.parametrize("mode", ["tgi", "lorax"])
def test_queries_name_only_series_and_labels_that_we_emit(mode):
    labels = {
        name + suffix: set(its_labels)
        for name, instrument in Metrics(mode, 1, 2).instruments()
        for suffix, its_labels, _ in instrument.samples()
    }
    for query in queries(mode):
        parts = list(nodes(promql_parser.parse(query)))
        groupings = [part for part in parts if isinstance(part, promql_parser.AggregateExpr)]
        grouped = {label for part in groupings if part.modifier for label in part.modifier.labels}
        selectors = [part for part in parts if isinstance(part, promql_parser.VectorSelector)]
        assert selectors, query
        for selector in selectors:
            pattern = selector.name or selector.matchers.matchers[0].value
            (name,) = [name for name in labels if re.fullmatch(pattern, name)]
            assert grouped <= labels[name], query


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus on the PATH")
def test_prometheus_answers_every_query_from_a_live_server(smollm, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", f"--web.listen-address={address}"]
    unanswered = set(queries("tgi"))

    def ask_again():
        server.post("/generate", {"inputs": "Hi " * 40, "parameters": {"max_new_tokens": 20}})
        for query in list(unanswered):
            url = f"http://{address}/api/v1/query?{urlencode({'query': query})}"
            with suppress(OSError), urlopen(url) as reply:
                values = [float(each["value"][1]) for each in json.load(reply)["data"]["result"]]
                if values and all(map(math.isfinite, values)):
                    unanswered.remove(query)
        return not unanswered

    with serve(smollm, fake=Fake(max_drafts=2)) as server:
        job = {"job_name": "tgi-py", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
        config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        with subprocess.Popen(command, cwd=tmp_path) as prometheus:
            try:
                wait_for(ask_again, 90)
            finally:
                prometheus.kill()
                print("Unanswered:", *unanswered, sep="\n")
