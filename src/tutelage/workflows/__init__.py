"""Commands that combine methods, or that use a model without training it."""
