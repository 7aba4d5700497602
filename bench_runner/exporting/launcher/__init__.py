"""The files that an export holds as they are. They import only the standard library, and nothing imports them."""
