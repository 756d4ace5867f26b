"""The fitted maps: from a tile of predictions to its probabilities."""
