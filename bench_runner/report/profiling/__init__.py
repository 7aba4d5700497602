"""A script's profile as text. Its page is in `report/html/`."""
