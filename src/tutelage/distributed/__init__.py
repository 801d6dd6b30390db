"""Data, tensor and pipeline parallelism on torch.distributed, applied to the one model from outside."""
