"""The start-up self-check: each kernel that a model uses is compared with the reference.

`trace` lists the distinct op calls of the model's step, with their real widths and strides. Each is
then run on small inputs by both back ends, the reference in fp32 on the host. Matmuls use the
loaded matrices themselves, of which `samples` keeps a few rows for the reference.
"""
