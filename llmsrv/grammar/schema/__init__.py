"""JSON Schema: how much of one a grammar can hold, and how the rest is validated."""
