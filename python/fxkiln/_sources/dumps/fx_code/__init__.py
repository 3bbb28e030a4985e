"""FX Python code, and what repros and exported programs print around it."""
