"""The program around the kernels: memory, the calling convention, and what runs at load."""
