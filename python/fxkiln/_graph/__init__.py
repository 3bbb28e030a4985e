"""A Graph, and what can be done with one without compiling it."""
