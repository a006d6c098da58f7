"""A snapshot in the forms that other programs read."""
