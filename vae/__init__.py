"""Video VAEs: reading their files, turning weights into graphs, and the `VideoVAE` object."""
