"""One encode, decode or comparison by one of our own nodes."""
