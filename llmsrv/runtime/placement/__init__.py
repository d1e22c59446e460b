"""Decides which device or worker holds which layers, and how large the KV pool is."""
