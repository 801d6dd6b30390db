"""Generation: a paged KV cache, continuous batching and sampling, and the `LLM` that puts text around them."""
