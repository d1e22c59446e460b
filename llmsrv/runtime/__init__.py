"""Loads a model onto devices, serves it, and closes it again."""
