"""Triton kernels. Without a GPU they run in its interpreter, if TRITON_INTERPRET=1 is set first."""
