"""Running a plan that has a backward pass."""
