"""The GPU back end: Triton kernels, cuBLAS for dense matrices, and CUDA graphs.

Triton compiles a kernel anew for an integer that is 1, a multiple of 16 or neither. So every
argument that changes from step to step is listed in `do_not_specialize`, and no stride is.
"""
