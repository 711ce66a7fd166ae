"""Video and `.latent` files, read and written in pieces."""
