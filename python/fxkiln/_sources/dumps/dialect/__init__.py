"""Torch-dialect MLIR."""
