"""The steps of a fit: survey the data, find a warm start, build an objective, minimise it."""
