"""Tokenizers, built from a GGUF file's metadata or from a model folder."""
