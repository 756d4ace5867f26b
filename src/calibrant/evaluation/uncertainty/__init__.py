"""The sampling error of an evaluation's metrics and reliability bins."""
