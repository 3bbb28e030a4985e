"""From primitive torch operations to loop nests: one node for each operation, and none for a view."""
