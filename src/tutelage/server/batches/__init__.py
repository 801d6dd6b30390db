"""OpenAI's batch API: a file of requests in, and a file of responses out."""
