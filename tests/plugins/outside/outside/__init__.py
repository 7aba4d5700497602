"""A package that adds one plug-in of each kind, and some broken ones."""
