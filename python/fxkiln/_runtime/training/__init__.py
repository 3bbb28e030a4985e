"""A whole optimiser step as one loaded module, and its checkpoints."""
