"""Constrained decoding: JSON Schema and GBNF become grammars, and grammars give token masks."""
