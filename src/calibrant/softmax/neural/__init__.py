"""A small network on top of the spatial model. torch is imported only when one is trained or run."""
