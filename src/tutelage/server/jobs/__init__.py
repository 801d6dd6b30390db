"""OpenAI's fine-tuning API. A job is `tutelage sft` or `tutelage dpo` in a child process."""
