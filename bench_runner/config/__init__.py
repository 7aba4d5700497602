"""The typed config of one experiment, and what its keys mean."""
