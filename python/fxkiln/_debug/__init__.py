"""Finds where a graph goes wrong, shrinks it, and shows where its time goes."""
