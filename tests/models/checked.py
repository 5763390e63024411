"""Loads a checkpoint on any back end, ready for the self-check."""

from msgspec.structs import replace

from tests.support.loading import prepare_load
from tgi_py.models.load import load_decoder
from tgi_py.models.self_check.run import SelfCheck
from tgi_py.weights.checkpoint import open_checkpoint


def ignore(progress):
    """A progress callback that does nothing."""


class Checked:
    """A loaded decoder, and its self-check."""

    def __init__(self, folder, ops, processors=4, rank=0, world_size=1, lora=True, **flags):
        load, _ = prepare_load(folder, **flags)
        self.load = load = replace(load, rank=rank, world_size=world_size, may_load_adapters=lora)
        self.check = SelfCheck(ops, processors)
        spec = load.spec
        with open_checkpoint(load.checkpoint) as checkpoint:
            self.model = load_decoder(spec, load, checkpoint, ops, "", ignore, self.check.samples)
        self.calls = self.check.calls(self.model, load)

    def run(self, *only):
        """Checks all ops, or those named. Returns the worst error, as a share of that allowed."""
        if not only:
            self.check.run(self.model, self.load, ignore)
        for call in self.calls:
            if call.op in only:
                self.check.check(call)
        return self.check.harness.worst
