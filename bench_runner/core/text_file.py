"""Turns a user's text file into text, however it was saved."""

import re


def text_of(raw: bytes) -> str:
    """Returns a file's text in whichever encoding it has, with Unix line ends and without DOS's end-of-file mark."""
    try:
        decoded = raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        from bs4.dammit import UnicodeDammit  # Importing it would take half of a tab completion's time.

        decoded = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    return re.sub(r"\r\n?", "\n", decoded).rstrip("\x1a")
