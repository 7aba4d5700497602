"""`tune` on a script that trains: it searches what can be changed from outside, and proves the loss curve."""
