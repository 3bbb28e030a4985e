"""Kernels on Vulkan's cooperative matrices, which a subgroup holds in a layout that only the driver knows."""
