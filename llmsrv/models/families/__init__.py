"""One file for each family of models, which builds its graph from a checkpoint."""
