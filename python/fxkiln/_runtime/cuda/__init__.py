"""Running modules on CUDA: the driver, memory, and calls that are replayed as graphs."""
