"""The command line: parses a command, calls its feature and sets the exit code."""
