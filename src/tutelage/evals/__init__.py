"""Evaluation: `runner` gets the models' outputs, `metrics` scores them, and `report` holds the result."""
