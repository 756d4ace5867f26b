"""What every layer stands on: errors, limits, settings and saved files."""
