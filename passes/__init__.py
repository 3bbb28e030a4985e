"""Rewrites of MLIR, from the torch dialect down to a stream program. Internal to fxkiln."""
