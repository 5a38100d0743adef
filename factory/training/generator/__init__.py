"""What the generator architectures share in training: the recipe, the data, the losses and the metrics."""
