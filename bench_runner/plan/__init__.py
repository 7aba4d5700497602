"""From overrides to experiments and their signatures."""
