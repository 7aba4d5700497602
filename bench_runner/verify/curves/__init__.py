"""The proof that a setting learns the same: curves of training runs, judged against the baseline's own spread."""
