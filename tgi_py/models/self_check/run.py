"""Decides whether to check, runs every check, and reports a wrong kernel."""

import logging
import os
import time
from collections.abc import Callable

import torch

from tgi_py.errors import Fault, first_line
from tgi_py.kernels.ops import Ops
from tgi_py.models.decoder import Decoder
from tgi_py.models.self_check import (
    attention,
    encoder,
    latent,
    pointwise,
    products,
    recurrent,
    sampling,
)
from tgi_py.models.self_check.harness import Harness, Mismatch
from tgi_py.models.self_check.samples import MatrixSamples
from tgi_py.models.self_check.trace import OpCall, trace
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.worker import LoadProgress, ProgressCallback
from tgi_py.system import devices

log = logging.getLogger(__name__)

VARIABLE = "TGI_PY_SELF_CHECK"

# Each function is named after the op that it checks. Every op that the decoder calls needs one.
_CHECK_FUNCTIONS: tuple[Callable[..., None], ...] = (
    pointwise.read_tokens,
    pointwise.gather,
    pointwise.add,
    pointwise.norm,
    pointwise.add_norm,
    pointwise.norm_heads,
    pointwise.sum_squares,
    pointwise.norm_slice,
    pointwise.rescale,
    pointwise.activate,
    pointwise.sigmoid_gate,
    pointwise.angles,
    pointwise.route,
    pointwise.moe_combine,
    pointwise.add_gated,
    pointwise.scale_logits,
    products.lookup,
    products.linear,
    products.expert_linear,
    products.lora,
    attention.rope_store,
    attention.attend,
    encoder.rope,
    encoder.bidirectional_attend,
    encoder.pool,
    latent.head_linear,
    latent.latent_store,
    latent.latent_attend,
    recurrent.causal_conv,
    recurrent.linear_attention,
    recurrent.selective_scan,
    sampling.penalize,
    sampling.apply_token_mask,
    sampling.sample,
    sampling.write_tokens,
)
CHECKS = {check.__name__: check for check in _CHECK_FUNCTIONS}


class SelfCheck:
    """One shard's check. The loader packs matrices through `samples`, and then calls `run`.

    `processors` is the number of multiprocessors that the back end's launches try to fill.
    """

    def __init__(self, ops: Ops, processors: int = 4) -> None:
        self.samples = MatrixSamples(ops)
        self.harness = Harness(ops, processors)
        self._ops = ops

    def calls(self, model: Decoder, load: LoadRequest) -> list[OpCall]:
        """The distinct op calls of this shard's forward pass and of its sampler."""
        settings = load.settings
        adapters = load.may_load_adapters and not settings.merge_adapter_weights
        calls = trace(model, self.samples, settings.max_adapter_rank if adapters else None)
        if not model.spec.task.generates:
            return calls
        sampler = ["penalize", "apply_token_mask", "sample"] if model.rank == 0 else []
        return calls + [OpCall(op, (model.vocab_size,)) for op in [*sampler, "write_tokens"]]

    def run(self, model: Decoder, load: LoadRequest, report: ProgressCallback) -> None:
        """Raises `Fault` at the first wrong kernel."""
        start = time.monotonic()
        calls = self.calls(model, load)
        for done, call in enumerate(calls):
            report(LoadProgress("checking kernels", done, len(calls)))
            self.check(call)
        if self._ops.device.type == "cuda":
            torch.cuda.empty_cache()
        log.info(
            "Self-check passed in %.1f s: %d ops agree with the reference in %d cases",
            time.monotonic() - start,
            len({call.op for call in calls}),
            len(calls),
        )

    def check(self, call: OpCall) -> None:
        """Checks one call. Raises `Fault` if the kernel is wrong or cannot run."""
        check = CHECKS[call.op]
        try:
            check(self.harness, *call.arguments)
        except Mismatch as mismatch:
            raise Fault(
                "kernel-mismatch",
                f"The {call.op} kernel disagrees with the reference on {self._platform()}; "
                f"{mismatch}",
                "report this message as a bug; meanwhile use the Triton version that torch pins, "
                "try another GPU, or pass --kernels reference (slow)",
            ) from None
        except (Fault, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # from the compiler, the launch, or CUDA at the next copy
            log.exception("The self-check of %s could not run", call.op)
            raise Fault(
                "triton-unusable",
                f"The {call.op} kernel cannot run on {self._platform()} "
                f"({type(error).__name__}: {first_line(error)})",
                "use the Triton version that torch pins, or pass --kernels reference (slow)",
            ) from error

    def _platform(self) -> str:
        ops = self._ops
        versions = [f"torch {torch.__version__}", f"Triton {_triton_version()}"]
        device = "the CPU"
        if ops.device.type == "cuda":
            gpu = devices.find_gpus().gpus[ops.device.index]
            device = f"{ops.device}, {gpu.name} (sm_{gpu.capability[0]}{gpu.capability[1]})"
            versions += [f"CUDA {torch.version.cuda}", f"driver {devices.installed_driver()}"]
        dtype = str(ops.dtype).removeprefix("torch.")
        return f"{device}, in {dtype}, with {', '.join(versions)}"


def self_check_for(ops: Ops) -> SelfCheck | None:
    """The check for a back end, or None if it needs none.

    By default only the Triton kernels on a GPU are checked. TGI_PY_SELF_CHECK=0 turns that off, and
    1 checks them under Triton's interpreter too.
    """
    on_gpu, setting = ops.device.type == "cuda", os.environ.get(VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise Fault("bad-flag", f"{VARIABLE} is {setting!r}", "set it to 0 or 1, or unset it")
    if ops.name != "triton" or not (on_gpu or setting == "1"):
        return None
    if setting == "0":
        log.warning("%s=0: the kernels are not checked against the reference", VARIABLE)
        return None
    if not on_gpu:
        return SelfCheck(ops)
    return SelfCheck(ops, torch.cuda.get_device_properties(ops.device).multi_processor_count)


def _triton_version() -> str:
    try:
        import triton
    except ImportError:
        return "absent"
    return str(triton.__version__)
