"""Products of 8-bit activations and 8-bit or 4-bit weights, which stay narrow until they are multiplied."""
