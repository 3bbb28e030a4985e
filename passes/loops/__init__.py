"""The loop-level form of a graph: buffers, and loop nests over scalar expressions that fill them."""
