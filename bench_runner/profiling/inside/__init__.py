"""The watcher, which runs inside the script."""
