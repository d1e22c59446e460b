"""Finds out from a template how its model writes calls and reasoning."""
