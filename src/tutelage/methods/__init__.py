"""Training methods: a loss and a loop each."""
