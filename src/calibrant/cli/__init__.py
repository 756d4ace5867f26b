"""The command line. It holds no logic that Python callers lack."""
