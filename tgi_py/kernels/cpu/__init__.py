"""The tuned CPU back end: numba kernels on packed weights, replayed by a pool of threads."""
