"""What a node tells its user: results, warnings and progress."""
