"""The subcommands of `tiled-video-vae`, one to a module, and the `options` and `data` that they share.

A subcommand's docstring is its help text. Its `add_arguments` declares its flags. Its `run` does the work and returns
what --json prints, or None on a rank that leaves the report to the first one.
"""
