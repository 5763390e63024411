"""A stand-in for CUDA's streams, events, graphs and memory that computes real values, late.

    with FakeCuda() as cuda:
        runtime = CudaRuntime(cuda.device, 1.0)

It takes the place of `torch.cuda`, and gives the worst schedule that CUDA allows: no work runs
until the host waits for it, and then only what that wait demands. So a missing wait, a reused
staging buffer or a use after free gives wrong values every time, where a GPU would give them
now and then.

| Module | Stands in for |
|---|---|
| `streams` | streams, events, and the rules of a capture |
| `memory` | torch's caching allocators, of device and of pinned memory |
| `graphs` | `torch.cuda.CUDAGraph` |
| `tensors` | CUDA tensors, torch's ops on them, and copies |
| `api` | the functions of `torch.cuda`, cuBLAS's state, and Triton's launches |
| `ops` | Triton's kernels, by the reference's quicker arithmetic |

It follows CUDA's and torch's documents and source, and has never been compared with a GPU.
"""

from tests.support.cuda.api import FakeCuda
from tests.support.cuda.streams import CudaError

__all__ = ["CudaError", "FakeCuda"]
