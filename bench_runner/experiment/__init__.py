"""Typed config, signatures and sweep planning. Never imports torch."""
