"""Reads single modules of a checkpoint, as a shard would."""

import json
from functools import cache

from tests.support.loading import prepare_load
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.settings import Settings
from tgi_py.specs.projection import Part, Projection
from tgi_py.specs.quantization import quant_scheme_of
from tgi_py.weights.checkpoint import open_checkpoint
from tgi_py.weights.linear import WeightReader


@cache
def _load(folder):
    return prepare_load(folder)[0]


def reader_of(folder, changes=None, **flags):
    load = _load(folder)
    config = json.loads((folder / "config.json").read_text()) | (changes or {})
    settings = Settings(**flags)
    scheme = quant_scheme_of(config, settings) if changes or flags else load.spec.scheme
    return WeightReader(open_checkpoint(load.checkpoint), scheme, settings, ReferenceOps())


def projection(modules, shape, rows=None, columns=None, **fields):
    outputs, inputs = shape
    parts = tuple(Part(module, outputs, rows or (range(outputs),)) for module in modules)
    return Projection(parts, inputs, columns or range(inputs), **fields)
