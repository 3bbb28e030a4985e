"""Times a module beside the other ways to run the same graph."""
