"""A step that stays joined to the PyTorch objects that it was compiled from."""
