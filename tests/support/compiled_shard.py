"""A real shard whose kernels are compiled for an H100, in bf16, and executed on the CPU.

`python -m tests.support.compiled_shard serve ...` is `tgi-py serve` on such a shard. Dense matmuls,
which are cuBLAS's on a GPU, are torch's. After each step the shard writes the names of the kernels
that its steps have launched to the file that COMPILED_SHARD_KERNELS names.
"""

import os
import sys
from pathlib import Path

MODULE = "tests.support.compiled_shard"
VARIABLE = "COMPILED_SHARD_KERNELS"


def make_worker():
    import torch

    from tests.kernels.conformance.back_ends import Compiled
    from tgi_py.models import load
    from tgi_py.shard.worker import ModelWorker

    back_end, launched = Compiled(90, torch.bfloat16), set()
    load.choose_ops = lambda *_: (back_end(None), "Running sm_90 kernels in bfloat16 on the CPU.")

    class Worker(ModelWorker):
        """Records the kernels that each step launches."""

        def step(self, plan):
            back_end.device.launched.clear()
            results = super().step(plan)
            launched.update(kernel.name for kernel in back_end.device.launched)
            Path(os.environ[VARIABLE]).write_text(" ".join(launched))
            return results

    return Worker()


if __name__ == "__main__":
    if sys.argv[1].isdigit():  # a shard is given its socket
        from tgi_py.shard.__main__ import serve

        serve(make_worker)
    else:
        from tgi_py.cli.main import main
        from tgi_py.front.shards import process

        process.SHARD_MODULE = MODULE
        main()
