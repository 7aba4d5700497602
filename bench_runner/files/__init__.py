"""Readers and writers that the supervisor and its workers both need. No torch."""
