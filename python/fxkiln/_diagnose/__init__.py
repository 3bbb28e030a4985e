"""Checks a module against eager, finds where it goes wrong, shrinks it, and shows where its time goes."""
