"""Products of activations that are rounded to 8 bits with weights of 8 or 4."""
