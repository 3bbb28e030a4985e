"""Shrinks a graph while the same failure remains."""
