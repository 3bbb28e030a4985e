"""Compiled code that stays joined to live PyTorch objects."""
