"""How the compiled work list shares out attention's keys, for Llama-3-8B on an H100."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.conformance.back_ends import MULTIPROCESSORS, Compiled
from tests.kernels.conformance.rig import Rig
from tgi_py.kernels.operands import AttentionParams
from tgi_py.kernels.triton import attention, splits

LAYER = AttentionParams(32, 8, 128, 128**-0.5)
GROUP = LAYER.heads // LAYER.kv_heads
CONTEXT = 32_768


class NotRun:
    """In place of a kernel, since executing 32k keys would take minutes. It notes its launches."""

    def __init__(self, kernel):
        self.names, self.launches = kernel.arg_names, []

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            self.launches.append((grid, dict(zip(self.names, arguments, strict=False)) | options))

        return launch


@pytest.fixture
def attend(monkeypatch):
    kernel = NotRun(attention._attend)
    monkeypatch.setattr(attention, "_attend", kernel)
    monkeypatch.setattr(splits, "_merge", NotRun(splits._merge))
    return kernel


def keys_by_program(attend, rows, in_a_graph):
    """Also checks that each tile's ranges are all the keys that it sees, once each."""
    ops = Compiled(90, torch.bfloat16)(None)
    rig = Rig(ops, ops.dtype)
    rig.mixed_graphs = in_a_graph
    batch = rig.batch(rows, padding=30 * in_a_graph)
    q = rig.empty(batch.shape.tokens, LAYER.heads * LAYER.head_size)
    ops.attend(q, LAYER, ops.new_cache(1, LAYER.kv_heads, LAYER.head_size), batch, q)

    keys, ranges, pairs = [], defaultdict(list), [0] * len(rows)
    for (entries, kv_heads), launch in attend.launches:
        assert entries == len(launch["work"])
        for row, pair, start, end, _, _ in launch["work"].tolist():
            if row >= 0:
                keys += [end - start] * kv_heads
                ranges[row, pair, launch["BLOCK_M"]].append((start, end))
    for (row, pair, tile_size), parts in ranges.items():
        _, before, new = rows[row]
        assert pair == pairs[row]
        pairs[row] = min(pair + tile_size, new * GROUP)
        starts, ends = zip(*parts, strict=True)
        assert (*starts, before + -(-pairs[row] // GROUP)) == (0, *ends)
    assert pairs == [new * GROUP for _, _, new in rows]
    return keys


@pytest.mark.parametrize("in_a_graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize(
    "rows",
    [
        [*[(0, 99, 1)] * 64, (1, CONTEXT - 1, 1)],
        [(1, CONTEXT - 1, 1), *((0, 9 + 15 * i, 1) for i in range(64))],
        [(1, CONTEXT, 30)],
        [(1, CONTEXT, 200)],
        [(1, CONTEXT - 1, 1)],
    ],
    ids=["64 short rows and 32k", "ragged", "a short turn on 32k", "a longer turn", "one stream"],
)
def test_no_program_has_more_than_twice_its_even_share_of_the_keys(attend, rows, in_a_graph):
    keys = keys_by_program(attend, rows, in_a_graph)
    assert len(keys) >= MULTIPROCESSORS[90]
    assert max(keys) <= 2 * sum(keys) / len(keys)


def test_a_fresh_prompt_is_not_split(attend):
    assert len(keys_by_program(attend, [(0, 0, 512)], False)) == 512 * LAYER.heads // 128


def test_layers_share_a_list_only_if_they_see_the_same_keys(attend):
    ops = Compiled(90, torch.bfloat16)(None)
    rig, cache = Rig(ops, ops.dtype), ops.new_cache(1, LAYER.kv_heads, LAYER.head_size)
    batch, q = replace(rig.batch([(0, 900, 1)]), memo={}), rig.empty(3, 4096)
    for layer in (LAYER, replace(LAYER, window=100), replace(LAYER, cap=30.0)):
        ops.attend(q, layer, cache, batch, q)
    full, windowed, capped = (launch["work"] for _, launch in attend.launches)
    assert full is capped and (full[0, 2], windowed[0, 2]) == (0, 768)
