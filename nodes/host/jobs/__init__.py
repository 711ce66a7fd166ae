"""The job that ComfyUI is running: its nodes, what it asks of this pack, and which node is running now."""
