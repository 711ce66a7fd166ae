"""A job's checked input, with the graph that it goes through."""
