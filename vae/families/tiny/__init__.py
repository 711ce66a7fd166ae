"""The tiny video VAEs (TAEHV)."""
