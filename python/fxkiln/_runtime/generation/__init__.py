"""Runs a compiled language model: prompts in, tokens out."""
