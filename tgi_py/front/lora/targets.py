"""Checks an adapter's tensors against the modules of the model."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from tgi_py.errors import Fault
from tgi_py.front.lora.peft_config import (
    CLASSIFIER,
    LoraConfig,
    ModuleOptions,
    by_module,
    damaged,
    unsupported,
)
from tgi_py.protocol.lora_payload import LoraTarget, TensorLocation, module_key
from tgi_py.specs import DecoderSpec
from tgi_py.specs.layout import shard_layout
from tgi_py.specs.pieces import ExpertStack, HeadStack, pieces, projections
from tgi_py.specs.tensors import TOWERS, unused_modules

log = logging.getLogger(__name__)


class LoraTargets:
    """The modules of one model that adapters can change. `merging` is into its weights."""

    def __init__(self, spec: DecoderSpec, max_rank: int, merging: bool = False) -> None:
        # An adapter names the embedding and the head apart, even if the checkpoint has only one.
        spec = replace(spec, names=replace(spec.names, embedding_in_head=False))
        layout = shard_layout(spec)
        self._max_rank = max_rank
        self._tables_from = spec.tables_from
        self._takes_images = spec.vision is not None
        self.head = module_key(spec.names.head)
        self._embedding = module_key(layout.embedding.parts[0].module)
        # An adapter may bring its own weights for these: a classifier, and the layers before it.
        self._replaceable = {module_key(layer.linear.parts[0].module) for layer in layout.pooler}
        self._shapes = {
            module_key(part.module): (part.outputs, projection.inputs)
            for piece in pieces(layout)
            if not isinstance(piece, ExpertStack)
            and piece not in (layout.positions, layout.token_types)
            for projection in projections(piece)
            for part in projection.parts
        }
        self._unused = set(map(module_key, unused_modules(spec)))
        self._skips_pooler = not spec.task.generates and not any(
            "pooler." in layer.module for layer in spec.pooler.layers
        )
        # Latent attention applies these head by head, which the LoRA kernels cannot follow.
        self._merge_only = {
            module_key(piece.projection.parts[0].module)
            for piece in pieces(layout)
            if isinstance(piece, HeadStack) and not merging
        }

    def check_identity(self, fingerprint: str) -> None:
        """Refuses any adapter but the one whose embedding and head the model was loaded with."""
        if self._tables_from not in (None, fingerprint):
            raise Fault(
                "adapter-unsupported",
                "The model runs with the embedding or LM head that its default adapter had at the "
                "start, so no other adapter fits it",
                "serve this one from another server, or restart with it as --adapter-id",
            )

    def targets(
        self, config: LoraConfig, tensors: Mapping[str, TensorLocation]
    ) -> dict[str, LoraTarget]:
        """Checks an adapter's tensors against the model, and groups them by module.

        Only shapes are compared, since the base model that a config names is often a path or null.
        """
        options, targets = ModuleOptions(config), {}
        modules = by_module(tensors)
        self._check_tables(config, modules)
        if self._takes_images and any(map(TOWERS.search, tensors)):
            log.warning(
                "The adapter's weights for the vision tower are not applied: images are encoded "
                "by the base model. If they were trained, merge the adapter with PEFT"
            )
        for module, fields in modules.items():
            if self._tables_from and module_key(module) in (self.head, self._embedding):
                fields = {k: v for k, v in fields.items() if k not in ("weight", "bias")}
            if not options.applies_to(module):
                fields = {name: fields[name] for name in ("bias", "weight") if name in fields}
            is_unused_pooler = self._skips_pooler and ".pooler." in f".{module}"
            if not fields or is_unused_pooler or module_key(module) in self._unused:
                continue
            if (key := module_key(module)) in targets:
                _mismatch(f"The adapter changes {key} in more than one stack of layers")
            targets[key] = self._target(module, fields, options)
        if not any(target.a for target in targets.values()):
            damaged("The adapter has no LoRA weights for its target_modules")
        return targets

    def _check_tables(
        self, config: LoraConfig, modules: Mapping[str, Mapping[str, TensorLocation]]
    ) -> None:
        """Refuses an embedding or a head that the model would have had to be loaded with."""
        trained = set(map(module_key, config.modules_to_save))
        saved = {module_key(module): fields.get("weight") for module, fields in modules.items()}
        for key in filter(self._shapes.__contains__, (self._embedding, self.head)):
            weight = saved.get(key)
            if key in trained and weight is None and not config.ensure_weight_tying:
                damaged(f"The adapter lists {key} in modules_to_save, and has no weights for it")
            rows, width = self._shapes[key]
            is_resized = weight and weight.shape[1:] == (width,) and weight.shape[0] != rows
            if not self._tables_from and (is_resized or (weight and key in trained)):
                raise Fault(
                    "adapter-unsupported",
                    f"The adapter has a {key} of its own "
                    f"({'another vocabulary size' if is_resized else 'modules_to_save'}), which "
                    "cannot share a batch with the base model's",
                    "start a server with it as --adapter-id"
                    if self.head in self._shapes
                    else "merge it into the model with PEFT's merge_and_unload(), and serve that",
                )

    def _target(
        self, module: str, fields: dict[str, TensorLocation], options: ModuleOptions
    ) -> LoraTarget:
        key, target = module_key(module), LoraTarget(**fields)  # type: ignore[arg-type]
        if ".experts" in module:
            unsupported(f"changes routed experts ({module})")
        if key in self._merge_only:
            raise Fault(
                "adapter-unsupported",
                f"The adapter changes {module}, which works only when merged into the weights",
                "serve it with --adapter-id and --merge-adapter-weights",
            )
        is_classifier = CLASSIFIER.search(module)
        if is_classifier and target.weight and self._shapes.get(key) != target.weight.shape:
            raise Fault(
                "adapter-misfit",
                f"The adapter has a {module} of {list(target.weight.shape)}, and the model has "
                f"{list(self._shapes[key]) if key in self._shapes else 'none'}",
                "start a server with it as --adapter-id; that one takes other adapters with as "
                "many labels",
            )
        if key not in self._shapes and not target.a:
            unsupported(f"trains {module}, apart from the linear layers")
        if key not in self._shapes or (key == self._embedding and target.a):
            _mismatch(f"The adapter changes {module}, which is no linear layer of this model")
        if target.weight and key not in (self.head, self._embedding, *self._replaceable):
            unsupported(f"replaces the weights of {module}")
        outputs, inputs = self._shapes[key]
        shapes: dict[str, tuple[int, ...]] = {"bias": (outputs,), "weight": (outputs, inputs)}
        if fields.keys() - shapes.keys():
            if not (target.a and target.b) or bool(target.magnitude) != options.config.use_dora:
                damaged(f"The adapter's tensors for {module} do not match its config")
            rank = options.rank(module)
            if rank > self._max_rank:
                raise Fault(
                    "adapter-too-large",
                    f"The adapter's rank, {rank}, is above the limit of {self._max_rank}",
                    "use a lower rank, or raise --max-adapter-rank",
                )
            shapes |= {"a": (rank, inputs), "b": (outputs, rank)}
            shapes |= {"b_bias": (outputs,), "magnitude": (outputs,)}
            target.scale = options.scale(module, rank)
        for name, info in fields.items():
            if info.shape != shapes[name]:
                _mismatch(
                    f"The adapter has a tensor of {list(info.shape)} for {module}, "
                    f"where this model and its config need {list(shapes[name])}"
                )
        return target


def _mismatch(problem: str) -> NoReturn:
    raise Fault("adapter-misfit", problem, "use it with the model that it was trained on")
