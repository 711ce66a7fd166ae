"""Writing files safely beside other processes: locks, and replacing a file whole or not at all."""
