"""Numba kernels for passes over a whole batch on a CPU, with their gradients. `ops` calls them from torch."""
