"""The shard process: one tensor-parallel rank, which holds weights and KV cache and runs steps.

A plan passes through `service` (gRPC), `worker_thread`, `worker`, `executor` (requests and
sampling) and `model_runner` (the forward pass). `warm_up` and `sizing` run once, at the start.
"""
