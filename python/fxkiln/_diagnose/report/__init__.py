"""The HTML report of a compilation."""
