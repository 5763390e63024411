"""Loads a model of no built-in family through transformers."""

from pathlib import Path
from typing import Any

import torch

from tgi_py.errors import Fault, first_line
from tgi_py.kernels.select import choose_fallback_ops
from tgi_py.models.transformers_model import TransformersModel
from tgi_py.models.vision.fallback.families import FAMILIES
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.worker import LoadProgress, ProgressCallback
from tgi_py.settings import Settings
from tgi_py.specs.fallback import needs_trust
from tgi_py.specs.tensors import abbreviate
from tgi_py.specs.vision.processor import PROCESSOR_FILES, image_processor_config
from tgi_py.weights.checkpoint import Checkpoint


def load_fallback(
    load: LoadRequest, checkpoint: Checkpoint, report: ProgressCallback
) -> TransformersModel:
    """The front has already checked, by `check_fallback`, that the flags allow this."""
    settings, family = load.settings, load.model_type
    ops, dtype = choose_fallback_ops(settings, load.stored_dtype, load.local_rank, load.local_size)
    summary = f"Running on {ops.device} through transformers, in {str(dtype).split('.')[1]}."

    report(LoadProgress("fetching weights"))
    folder = checkpoint.folder()
    report(LoadProgress("loading weights through transformers"))
    try:
        files = (folder / name for name in PROCESSOR_FILES)
        processor = image_processor_config({f.name: f.read_bytes() for f in files if f.exists()})
        has_tower = family in FAMILIES and any("vision_model." in name for name in checkpoint.names)
        # Idefics has no class for its text alone.
        sees = has_tower and (
            family.startswith("idefics") or bool(processor and settings.max_images)
        )
        module = _from_pretrained(folder, settings, dtype, sees).to(ops.device)
        image_side = FAMILIES[family](module, processor) if sees else None
        return TransformersModel(module, ops, summary, settings.max_total_tokens, image_side)
    except (Fault, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers and a repository's code may raise anything
        if "trust_remote_code" in str(error) and not settings.trust_remote_code:
            raise needs_trust(family) from error
        raise Fault(
            "fallback-failed",
            f"transformers cannot run this {family} model "
            f"({type(error).__name__}: {first_line(error)})",
            "check that it generates text, and install the versions of transformers and of any "
            "other package that its model card names",
        ) from error


def _from_pretrained(folder: Path, settings: Settings, dtype: torch.dtype, sees: bool) -> Any:
    import transformers  # an optional extra, and slow to import

    transformers.logging.disable_progress_bar()
    trust = {"trust_remote_code": settings.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    if sees:
        auto_class = transformers.AutoModelForImageTextToText
    elif config.is_encoder_decoder:
        auto_class = transformers.AutoModelForSeq2SeqLM
    else:
        auto_class = transformers.AutoModelForCausalLM
    module, loading_info = auto_class.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **trust
    )
    if missing := sorted(loading_info["missing_keys"]):  # transformers would fill them at random
        raise Fault(
            "missing-tensors",
            f"The checkpoint lacks tensors that {type(module).__name__} needs: "
            f"{abbreviate(missing)}",
            "serve a complete upload of a model that generates text",
        )
    return module
