"""The self-check at start: each kernel that a model uses, against the reference back end.

`trace` lists the distinct op calls of the model's step, with their real widths and strides. Each
is then run on small inputs by both back ends, the reference in fp32 on the host. Products use the
loaded matrices themselves, of which `samples` keeps a few rows for the reference.
"""
