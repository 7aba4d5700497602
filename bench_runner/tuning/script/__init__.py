"""`tune` on a user's script: a search for each of its modules, and then the script itself, both ways."""
