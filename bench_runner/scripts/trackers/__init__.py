"""Keeps a watched script from logging to the user's experiment trackers, and from pushing to a hub.

It runs in the script's processes, and needs only the standard library and what the script itself has imported.
"""
