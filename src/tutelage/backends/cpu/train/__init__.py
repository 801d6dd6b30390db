"""Fused forward and backward kernels for whole batches. `autograd` makes torch operations of them."""
