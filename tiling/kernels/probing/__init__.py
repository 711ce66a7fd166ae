"""Measuring how fast each kernel is on the real device."""
