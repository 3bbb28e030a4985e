"""Loads and calls compiled modules. Imports neither torch nor a compiler."""
