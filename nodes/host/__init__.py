"""All that adapts ComfyUI: its VAE, other packs' patches, its memory manager, its data types and its versions."""
