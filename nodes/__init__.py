"""The ComfyUI nodes. No other package imports ComfyUI."""
