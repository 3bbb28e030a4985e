"""Checks a module against eager PyTorch, and makes up inputs to do it with."""
