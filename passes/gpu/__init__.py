"""Kernels for GPUs. Each is written once; `cuda` and `vulkan` supply the few instructions that differ."""
