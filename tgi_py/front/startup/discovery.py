"""What start-up has found and read of a model's files, with the faults that it met."""

from dataclasses import dataclass, field
from typing import Any

from tgi_py.front.startup.faults import FaultList
from tgi_py.front.startup.model import ModelStorage
from tgi_py.settings import Settings
from tgi_py.store.repo import Repo
from tgi_py.store.sources.mirror import Mirror
from tgi_py.store.weight_files import WeightIndex


@dataclass
class Discovery:
    """The files of a model, as far as they could be found and read.

    A field that could not be learnt is None, and `faults` says why.
    """

    settings: Settings  # with a PEFT repository turned into its base model and an adapter
    repo: Repo | None = None
    weights_repo: Repo | None = None  # another one under --weights-cache-override
    adapter_repo: Repo | None = None  # the PEFT repository that was given as the model
    mirror: Mirror | None = None
    config: dict[str, Any] | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    weights: WeightIndex | None = None
    is_gguf: bool = False
    module_files: dict[str, bytes] = field(default_factory=dict)  # sentence-transformers' configs
    tables: tuple[Repo, WeightIndex] | None = None  # see `ModelStorage`
    faults: FaultList = field(default_factory=FaultList)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the checkpoint's tensors, and of those that the default adapter brings."""
        indexes = self.weights, self.tables and self.tables[1]
        return {name: shape for index in indexes if index for name, shape in index.shapes.items()}

    def storage(self) -> ModelStorage:
        """Where the model is. Raises the faults, if there are any."""
        self.faults.raise_if_any()
        assert self.repo and self.weights_repo and self.weights
        return ModelStorage(
            repo=self.repo,
            weights_repo=self.weights_repo,
            weights=self.weights,
            adapter_repo=self.adapter_repo,
            mirror=self.mirror,
            tables=self.tables,
        )
