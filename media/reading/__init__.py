"""Reading videos, numbered pictures and sound as a player would."""
