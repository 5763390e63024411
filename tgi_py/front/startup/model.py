"""The resolved model: everything that start-up learns about a model, as one immutable value."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tgi_py.settings import Settings
from tgi_py.specs import DecoderSpec
from tgi_py.specs.medusa import MedusaSpec
from tgi_py.specs.pooling import Task
from tgi_py.store.repo import Repo
from tgi_py.store.sources.mirror import Mirror
from tgi_py.store.weight_files import WeightIndex


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelStorage:
    """Where a model's files are, and where each tensor is in them. A download needs only this."""

    repo: Repo
    weights_repo: Repo  # `repo`, except under --weights-cache-override
    weights: WeightIndex
    adapter_repo: Repo | None  # set if --model-id named a PEFT adapter; `repo` is then its base
    mirror: Mirror | None  # set under --s3-mirror
    tables: tuple[Repo, WeightIndex] | None = None  # the default adapter's embedding or LM head


@dataclass(frozen=True, slots=True, kw_only=True)
class ResolvedDraft:
    """What --draft-model names, once it is known to suit the model."""

    spec: DecoderSpec | MedusaSpec
    storage: ModelStorage


@dataclass(frozen=True, slots=True, kw_only=True)
class ResolvedModel:
    """A model that has passed every check that needs none of its weights' bytes.

    The engine and the shards take what they know of the model from here, and none of them parses
    config.json or builds a spec again. To serve another format, produce this value from it.
    """

    settings: Settings  # a PEFT repository has been turned into its base model and an adapter
    config: Mapping[str, Any]  # config.json
    model_type: str
    spec: DecoderSpec | None  # with the checkpoint's tensor names; None if transformers runs it
    stored_dtype: str  # of most of the checkpoint's floats
    files: dict[str, bytes]  # by name: the tokenizer's files, chat templates and configs
    storage: ModelStorage
    draft: ResolvedDraft | None = None

    @property
    def task(self) -> Task:
        return self.spec.task if self.spec else Task()

    @property
    def commit(self) -> str | None:
        return self.storage.repo.listing.commit

    @property
    def pipeline_tag(self) -> str | None:
        return self.storage.repo.listing.pipeline_tag

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.config.get("is_encoder_decoder"))
