"""ComfyUI's VAEs on the engine: which ones it can run, their weights, and their memory."""
