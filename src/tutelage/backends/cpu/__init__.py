"""Numba kernels for the CPU: `train` works on whole batches, and `decode` on the steps of a quantized model."""
