"""Writes a graph, or a part of one, as a dump."""
