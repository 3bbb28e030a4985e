"""From any FX graph to a Graph of primitive operations."""
