"""Quantized inference: the model is traced once, and each step replays the trace in one Numba call."""
