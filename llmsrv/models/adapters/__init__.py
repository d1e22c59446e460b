"""LoRA adapters: reading their files, and fitting them to the matrices of a model."""
