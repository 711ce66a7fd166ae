"""What a device can do, how fast, and how much memory it has free."""
