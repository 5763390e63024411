"""Loads a model of no family here through transformers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tgi_py.errors import Fault
from tgi_py.kernels.select import choose_ops
from tgi_py.models.dtype import stored_dtype
from tgi_py.models.transformers_model import TransformersModel
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.worker import LoadProgress
from tgi_py.settings import Settings
from tgi_py.specs.fallback import check_fallback, needs_trust
from tgi_py.specs.families.registry import model_type
from tgi_py.specs.tensors import listed
from tgi_py.weights.checkpoint import Checkpoint


def load_fallback(
    load: LoadRequest, checkpoint: Checkpoint, report: Callable[[LoadProgress], None]
) -> TransformersModel:
    config, settings = json.loads(load.config), load.settings
    check_fallback(config, settings, load.world_size)
    family = model_type(config)
    stored = stored_dtype(checkpoint)
    ops, _ = choose_ops(settings, stored, load.local_rank, load.local_size, plain=True)
    dtype = getattr(torch, settings.dtype) if settings.dtype else ops.dtype
    summary = f"Running on {ops.device} through transformers, in {str(dtype).split('.')[1]}."

    report(LoadProgress("fetching weights"))
    folder = checkpoint.folder()
    report(LoadProgress("loading weights through transformers"))
    try:
        module = _from_pretrained(folder, settings, dtype).to(ops.device)
        return TransformersModel(module, ops, summary, settings.max_total_tokens)
    except (Fault, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers and a repository's code may raise anything
        if "trust_remote_code" in str(error) and not settings.trust_remote_code:
            raise needs_trust(family) from error
        reason = str(error).strip().partition("\n")[0][:300]
        raise Fault(
            "fallback-failed",
            f"transformers cannot run this {family} model ({type(error).__name__}: {reason})",
            "check that it generates text, and install the versions of transformers and of any "
            "other package that its model card names",
        ) from error


def _from_pretrained(folder: Path, settings: Settings, dtype: torch.dtype) -> Any:
    import transformers  # an optional extra, and slow to import

    transformers.logging.disable_progress_bar()
    trust = {"trust_remote_code": settings.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    if config.is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    else:
        kind = transformers.AutoModelForCausalLM
    module, found = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True, **trust)
    if missing := sorted(found["missing_keys"]):  # transformers would fill them at random
        raise Fault(
            "missing-tensors",
            f"The checkpoint lacks tensors that {type(module).__name__} needs: {listed(missing)}",
            "serve a complete upload of a model that generates text",
        )
    return module
