"""What all families of calibrators share: the fitted map, the estimator that holds it, and applying it."""
