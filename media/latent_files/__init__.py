"""The .latent format, and what a latent remembers of its clip."""
