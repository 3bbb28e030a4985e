"""A Hugging Face language model as the graphs of a generator."""
