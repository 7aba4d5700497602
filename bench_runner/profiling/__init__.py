"""The `profile` command: where a script's time goes, and what to do about it."""
