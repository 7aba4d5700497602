"""Runs a user's unedited script with an agent inside it, and holds back its side effects."""
