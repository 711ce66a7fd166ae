"""A network as plain data, and what follows from its shape alone: wiring, demand and schedules."""
