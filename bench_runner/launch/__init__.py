"""Runs a sweep's jobs and supervises their workers. Never imports torch."""
