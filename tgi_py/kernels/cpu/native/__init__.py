"""The kernels, and the small language that they are written in.

Nothing here runs as Python. `compiler` has numba turn it into an object file, and is the only
module that imports numba, so a start with cached kernels never does.
"""
