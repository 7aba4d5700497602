"""Results for people to read. Never imports torch."""
