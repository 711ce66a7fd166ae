"""Tile Every Video VAE: serving the VAE calls of other nodes, in the jobs that ask for it."""
