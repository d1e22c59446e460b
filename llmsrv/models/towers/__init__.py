"""Vision towers: each turns a projector's settings and tensors into a graph of parts and the host's work on them."""
