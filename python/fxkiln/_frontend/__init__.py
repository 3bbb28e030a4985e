"""From FX graphs and live PyTorch to primitive operations in the torch dialect."""
