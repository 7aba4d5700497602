"""Statistics, verdicts and advice. No I/O."""
