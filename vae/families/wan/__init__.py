"""Wan 2.1 and 2.2, and the image VAEs that are made of their blocks."""
