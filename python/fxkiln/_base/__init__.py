"""What every layer shares. Imports neither torch, torch-mlir nor SymPy."""
