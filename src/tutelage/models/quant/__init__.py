"""INT8 and INT4 weights: plain rounding, and rounding that is calibrated on text."""
