"""Writing videos and numbered pictures, with their sound, and joining them."""
