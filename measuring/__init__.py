"""Counting and timing what torch code does, for checks, comparisons and benchmarks."""
