"""Decides what shares a kernel, how buffers are laid out, and what runs once at load."""
