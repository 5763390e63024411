"""Against a driver library that the test builds."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tgi_py.core import devices

DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { if (!getenv("STATUS")) abort(); return atoi(getenv("STATUS")); }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "NVIDIA L4"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (24UL + device) << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which - 67; return 0; }
"""
ASK = """
import json, sys
from tgi_py.core.devices import survey
gpus, obstacle = survey()
print(json.dumps([gpus, str(obstacle), "torch" in sys.modules]))
"""
L4 = devices.Gpu("NVIDIA L4", 24 << 30, (8, 9))


@pytest.fixture(scope="module")
def survey_with(tmp_path_factory):
    if not shutil.which("gcc") or sys.platform != "linux":
        pytest.skip("needs gcc, on Linux")
    folder = tmp_path_factory.mktemp("driver")
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    (folder / "torch").mkdir()
    (folder / "torch" / "__init__.py").touch()  # a build without CUDA

    def survey(**variables):
        path = os.pathsep.join([str(folder), *sys.path])
        env = os.environ | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": path} | variables
        gpus, obstacle, imported = json.loads(
            subprocess.check_output([sys.executable, "-c", ASK], env=env)
        )
        assert not imported
        return gpus, obstacle

    return survey


def test_it_lists_the_gpus_even_where_torch_cannot_use_them(survey_with):
    gpus, obstacle = survey_with(STATUS="0")
    assert gpus == [["NVIDIA L4", 24 << 30, [8, 9]], ["NVIDIA L4", 25 << 30, [8, 9]]]
    assert "NVIDIA L4" in obstacle and "[torch-without-cuda]" in obstacle


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"STATUS": "100", "CUDA_VISIBLE_DEVICES": "x"}, "no GPU with CUDA_VISIBLE_DEVICES='x'"),
        ({"STATUS": "803"}, "gave CUDA error 803"),
        ({}, "driver crashed"),
    ],
)
def test_a_driver_that_fails_gets_a_sentence(survey_with, variables, said):
    gpus, obstacle = survey_with(**variables)
    assert gpus == [] and said in obstacle


@pytest.mark.parametrize(("mark", "said"), [("/", "--gpus all"), ("/absent", "No NVIDIA driver")])
def test_no_driver_in_a_container_and_outside(monkeypatch, mark, said):
    monkeypatch.setattr(devices, "_DRIVER", "libabsent.so.1")
    monkeypatch.setattr(devices, "_CONTAINER_MARKS", [mark])
    assert said in str(devices.survey.__wrapped__().obstacle)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton has Linux wheels only")
def test_a_missing_compiler_or_header_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("CC", "absent-cc")
    assert "there is no absent-cc" in str(devices.triton_obstacle([L4]))
    monkeypatch.setenv("CC", sys.executable)
    assert devices.triton_obstacle([L4]).code == "no-python-headers"
    (tmp_path / "Python.h").touch()
    assert devices.triton_obstacle([L4]) is None
