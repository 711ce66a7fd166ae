"""One encode or decode: its plan, its memory, and its run."""
