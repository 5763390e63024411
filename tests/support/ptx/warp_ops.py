"""Instructions by which threads exchange registers or wait for each other."""

import numpy as np

from tests.support.ptx.decode import Decoder, InstructionSet, Step
from tests.support.ptx.errors import ExecutionError
from tests.support.ptx.parse import Operand
from tests.support.ptx.shared_memory import pass_barrier
from tests.support.ptx.threads import Cohort

INSTRUCTIONS = InstructionSet()


def _whole_warps(d: Decoder, members: Operand) -> Step:
    """Checks that whole warps take part, the only member mask that is modelled."""
    read = d.bits(members, 32)

    def check(cohort: Cohort) -> None:
        if (read(cohort) != 0xFFFFFFFF).any():
            raise ExecutionError("unknown form (a member mask for part of a warp)")
        cohort.require_whole(32)

    return check


@INSTRUCTIONS.decodes("bar", "barrier")
def _barrier(d: Decoder) -> Step:
    """Barrier 0, which every thread of the CTA must reach; or a whole warp's barrier."""
    d.need("sync")
    if d.take("warp"):
        return _whole_warps(d, d.expect(1)[0])
    d.take("cta")
    d.take("aligned")
    d.literal(d.expect(1)[0], 0)

    def barrier(cohort: Cohort) -> None:
        cohort.require_all("barrier")
        pass_barrier(cohort.clock)

    return barrier


@INSTRUCTIONS.decodes("fence")
def _fence(d: Decoder) -> Step:
    """Only the proxy fence, which has no effect here: a missing one is not noticed."""
    d.need("proxy")
    d.need("async")
    d.take("shared::cta")
    d.expect(0)
    return lambda cohort: None


@INSTRUCTIONS.decodes("shfl")
def _shuffle(d: Decoder) -> Step:
    """A thread whose source lane is out of range keeps its own value."""
    d.need("sync")
    mode, kind = d.need("up", "down", "bfly", "idx"), d.need("b32")
    destinations, a, b, c, members = d.expect(5)
    check = _whole_warps(d, members)
    destination, _, predicate = str(destinations).partition("|")
    write, write_valid = d.writer(destination, kind), d.writer(predicate or "_", "pred")
    read, read_offset, packed = d.bits(a, 32), d.reader(b, "s32"), d.literal(c)
    segment = packed >> 8 & 31

    def shuffle(cohort: Cohort) -> None:
        check(cohort)
        thread = np.arange(cohort.shape[1])[None]
        lane, offset = thread & 31, read_offset(cohort) & 31
        if mode == "idx":
            source = lane & segment | offset & ~segment
        else:
            source = {"up": np.subtract, "down": np.add, "bfly": np.bitwise_xor}[mode](lane, offset)
        bound = lane & segment | packed & 31 & ~segment
        valid = source >= bound if mode == "up" else source <= bound
        source, value = np.where(valid, thread - lane + source, thread), read(cohort)
        if value.shape[1] > 1:
            uniform = len(source) == 1
            value = value.take(source[0], 1) if uniform else np.take_along_axis(value, source, 1)
        write(cohort, value)
        write_valid(cohort, valid)

    return shuffle


@INSTRUCTIONS.decodes("redux")
def _reduce(d: Decoder) -> Step:
    d.need("sync")
    functions: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
    functions |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    function, kind = functions[d.need(*functions)], d.need("u32", "s32", "b32")
    destination, source, members = d.expect(3)
    check = _whole_warps(d, members)
    write, read = d.writer(destination, kind), d.reader(source, kind)

    def reduce(cohort: Cohort) -> None:
        check(cohort)
        by_warp = cohort.spread(read(cohort)).reshape(cohort.shape[0], -1, 32)
        write(cohort, function.reduce(by_warp, 2).repeat(32, 1))

    return reduce
