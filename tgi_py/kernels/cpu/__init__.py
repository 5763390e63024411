"""The CPU back end: kernels compiled for this processor, and a thread pool that runs them."""
