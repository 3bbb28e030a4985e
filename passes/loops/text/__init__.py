"""The loop IR as text. It has Python's syntax, and is parsed but never executed."""
