"""Window tables and state snapshots on the CUDA stand-in: graphs, streams and steps in flight.

The kernels' arithmetic is the reference's, since Triton's interpreter would take minutes here.
"""

from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from tests.models.compare import prompt
from tests.models.rows.table import ROWS
from tests.support.cuda import FakeCuda
from tests.support.cuda.ops import QuickOps
from tests.support.runner import Driver, SchedulerLoop
from tests.support.tiny import make_tiny
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.protocol.request import LogprobOptions, Request, SamplingParams

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces torch.cuda")

FLAGS = {"device": "cpu", "dtype": "float32", "max_batch_size": 2, "max_active_adapters": 1}
FLAGS |= {"max_batch_total_tokens": 512, "max_batch_prefill_tokens": 64, "speculate": 3}
# Mostly one token, so that there are drafts. The raw logprobs still show a wrong state.
LOOPING = SamplingParams(temperature=1, seed=1, logit_bias=((40, 62.0), (41, 60.0)))
RAW = LogprobOptions(raw_logprobs=True)


def quick_ops(cuda):
    ops, on_host = QuickOps(cuda, (2,)), ReferenceOps()
    for name in ("causal_conv", "linear_attention", "sigmoid_gate"):
        setattr(ops, name, partial(cuda.launch, getattr(on_host, name)))
    return ops


def chat(driver, **limits):
    """A turn whose answer crosses a block boundary; then the next, beside the first again."""
    loop, first = SchedulerLoop(driver, **limits), prompt(122)

    def add(ids, count):
        fields = {"sampling": LOOPING, "logprob_options": RAW}
        return loop.add(Request(prompt=ids, max_new_tokens=count, **fields))

    outs = [add(first, 16)]
    loop.finish()
    outs += [add(first + outs[0].tokens + prompt(3), 3), add(first, 3)]
    loop.finish()
    return outs


@pytest.mark.parametrize(
    "row", ["qwen3_5", *(pytest.param(row, marks=pytest.mark.slow) for row in ("gemma3", "mamba2"))]
)
def test_prefix_hits_give_the_references_answers(tmp_path, row):
    family, changes, _ = ROWS[row]
    folder = make_tiny(tmp_path, family, **changes)
    reference = Driver(folder, kernels="reference", **FLAGS)
    expected = chat(reference, prefix_caching=False, max_drafts=0)
    with FakeCuda() as cuda:
        driver = Driver(folder, ops=quick_ops(cuda), **FLAGS)
        outs = chat(driver)
        assert cuda.replays and driver.num_planned_ahead and driver.num_accepted_drafts
    assert driver.num_cached_tokens == 128 + 64
    for out, alone in zip(outs, expected, strict=True):
        assert (out.error, out.tokens) == (None, alone.tokens)
        assert out.logprobs == pytest.approx(alone.logprobs, abs=1e-4)
