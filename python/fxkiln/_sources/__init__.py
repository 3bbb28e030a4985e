"""Where a Graph comes from: a dump, a live model, or a training step."""
