"""The Transformer. It knows no cache, no parallelism and no file format."""
