"""Runs the passes and IREE in a worker process, and caches what they produce."""
