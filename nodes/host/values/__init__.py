"""ComfyUI's LATENT and VIDEO, and the files that they are saved to."""
