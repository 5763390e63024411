import json
import re
import shlex
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml
from kubernetes_validate import validate

from tgi_py.cli.launch import read_launch
from tgi_py.front.api.http.route import Access
from tgi_py.front.api.http.routes import GROUPS
from tgi_py.settings.flags import FLAGS
from tgi_py.store.sources.disk import unreadable
from tgi_py.telemetry.metrics import Metrics

ROOT = Path(__file__).parents[2]
KUBERNETES = "1.30"  # the first with a preStop sleep by default
DOCUMENTS = [
    document
    for path in sorted((ROOT / "deploy").glob("*.yaml"))
    for document in yaml.safe_load_all(path.read_text())
]
TEMPLATES = ("leaderTemplate", "workerTemplate")


def only(**fields):
    return {"type": "object", "properties": fields, "additionalProperties": False}


# The fields that we use of leaderworkerset.x-k8s.io/v1, for which no package has the schema.
LEADER_WORKER_SET = only(
    replicas={"type": "integer"},
    startupPolicy={"enum": ["LeaderCreated", "LeaderReady"]},
    leaderWorkerTemplate=only(
        size={"type": "integer"},
        restartPolicy={"enum": ["RecreateGroupOnPodRestart", "None"]},
        **dict.fromkeys(TEMPLATES, True),
    ),
)


def of_kind(kind):
    return next(document["spec"] for document in DOCUMENTS if document["kind"] == kind)


GROUP = of_kind("LeaderWorkerSet")["leaderWorkerTemplate"]
PODS = [of_kind("Deployment")["template"], *(GROUP[name] for name in TEMPLATES)]


def settings_of(pod):
    given = {each["name"]: each["value"] for each in pod["spec"]["containers"][0]["env"]}
    assert set(given) <= {name for flag in FLAGS for name in flag.variables}
    given = {name: text.replace("$(LWS_WORKER_INDEX)", "1") for name, text in given.items()}
    return read_launch({}, given).settings


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda document: document["kind"])
def test_a_manifest_fits_its_schema(document):
    if document["kind"] != "LeaderWorkerSet":
        assert validate(document, KUBERNETES, strict=True)
        return
    jsonschema.validate(document["spec"], LEADER_WORKER_SET)
    for name in TEMPLATES:
        assert validate({"apiVersion": "v1", "kind": "Pod", **GROUP[name]}, KUBERNETES, strict=True)


@pytest.mark.parametrize("pod", PODS)
def test_a_pod_agrees_with_the_server(pod):
    settings, (container,) = settings_of(pod), pod["spec"]["containers"]
    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    grace = pod["spec"]["terminationGracePeriodSeconds"]
    assert grace > pause + settings.graceful_termination_timeout
    assert all(port["containerPort"] == settings.port for port in container.get("ports", ()))
    routes = [route for group in GROUPS.values() for route in group if route.access is Access.OPEN]
    probed = {probe["httpGet"]["path"] for key, probe in container.items() if key.endswith("Probe")}
    assert probed <= {route.path for route in routes}


def test_the_world_is_every_gpu_of_the_group():
    for pod in PODS[1:]:
        gpus = int(pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
        assert settings_of(pod).world_size == GROUP["size"] * gpus


def test_the_autoscaler_reads_gauges_that_we_emit():
    for metric in of_kind("HorizontalPodAutoscaler")["metrics"]:
        assert f"# TYPE {metric['pods']['metric']['name']} gauge" in Metrics("tgi", 1, 2).render()


@pytest.mark.parametrize(
    ("given", "status", "said"),
    [
        ({}, 0, "pip install torch\n"),
        ({"CUDA": "12"}, 0, "/whl/cu126 torch\n"),
        ({"CUDA": "12.4"}, 1, "CUDA is '12.4': pass --build-arg CUDA=12 or CUDA=13\n"),
    ],
)
def test_the_build_argument_chooses_torch(given, status, said):
    text = (ROOT / "Containerfile").read_text().replace("\\\n", "")
    stage = text.partition("AS build-cuda\n")[2].partition("\nFROM")[0]
    arguments = dict(re.findall(r"^ARG (\w+)=(.*)", stage, re.MULTILINE)) | given
    step = re.search(r"^RUN (.*)", stage, re.MULTILINE)[1].replace("/opt/tgi-py/bin/", "echo ")
    shell = subprocess.run(step, shell=True, env=arguments, capture_output=True, text=True)
    assert shell.returncode == status and (shell.stdout + shell.stderr).endswith(said)


def test_the_image_names_files_and_a_command_that_exist():
    text = (ROOT / "Containerfile").read_text()
    for line in re.findall(r"^COPY (?!--from)(.*)", text, re.MULTILINE):
        assert all((ROOT / source).exists() for source in shlex.split(line)[:-1])
    (command,) = json.loads(re.search(r"^ENTRYPOINT (.*)", text, re.MULTILINE)[1])
    assert f"\n{command} = " in (ROOT / "pyproject.toml").read_text()


def test_each_image_runs_as_user_1000_unless_it_is_built_for_sagemaker():
    header, *stages = (ROOT / "Containerfile").read_text().split("\nFROM ")
    assert "\nARG RUN_AS=1000:1000" in header
    images = [stage for stage in stages if stage.startswith("runtime ")]
    assert len(images) == 2
    assert all(stage.endswith("\nARG RUN_AS\nUSER ${RUN_AS}\n") for stage in images)
    denial = unreadable("/opt/ml/model/config.json", PermissionError(13, "Permission denied"))
    assert "--build-arg RUN_AS=root" in denial.remedy
