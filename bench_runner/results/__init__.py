"""The store, the table and its statistics. Never imports torch."""
