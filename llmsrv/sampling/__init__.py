"""Samplers and penalties: from one row of logits to the next token."""
