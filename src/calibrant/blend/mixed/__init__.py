"""`Blend`: several kinds of blend, compared on held-out folds and mixed."""
