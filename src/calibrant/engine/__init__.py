"""Run a function over all the data, tile by tile: on threads, a GPU or Dask."""
