"""The sandbox's part in a script's Python processes. It imports only the standard library."""
