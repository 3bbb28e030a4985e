"""A whole optimiser step as one module. Only `capture` and `live` import torch."""
