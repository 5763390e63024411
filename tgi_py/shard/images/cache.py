"""Rank 0's cache of the vision tower's outputs, and the encoding that fills it."""

from collections.abc import Generator

from torch import Tensor

from tgi_py.errors import InvalidRequest
from tgi_py.models.model import LoadedModel
from tgi_py.protocol.media import EncodeImage
from tgi_py.protocol.step import Admit

# A slice costs what this fraction of a full prefill step does. On a CPU that is 64 tokens, where
# a chunk beside running streams starts at 160.
_SLICES_PER_STEP = 8


class ImageCache:
    """Each resident image's features, by digest.

    The front bounds its bytes, as it does the KV cache's: each `EncodeImage` says what to keep.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self.by_digest: dict[bytes, Tensor] = {}

    def encode(self, image: EncodeImage) -> Generator[None, None, None]:
        """Runs one slice of the tower each time it is advanced, and caches the result at its end.

        A slice is waited for, or a GPU's queue would hold the whole tower ahead of the next step.
        """
        runtime = self._model.ops.runtime
        for digest in self.by_digest.keys() - set(image.keep):
            del self.by_digest[digest]
        slice_tokens = runtime.policy.default_max_step_tokens // _SLICES_PER_STEP
        job = self._model.encode_image(image.pixels, slice_tokens)
        while True:
            job.advance()
            if event := runtime.record_event():
                event.synchronize()
            if job.done:
                break
            yield
        if len(job.output) != image.num_tokens:
            raise InvalidRequest(
                f"an image has {image.num_tokens} tokens in the prompt, but the model's vision "
                f"tower gave {len(job.output)}: its processor's config does not fit the model"
            )
        self.by_digest[image.pixels.digest] = job.output

    def features(self, admit: Admit) -> list[Tensor | None]:
        """Those of each of a sequence's images, or None for one that its prefix hit covers."""
        return [
            self.by_digest[span.digest] if span.end > admit.num_cached_tokens else None
            for span in admit.images
        ]
