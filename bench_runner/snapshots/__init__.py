"""The user's code: finding it, taking a snapshot of it, and running from one."""
