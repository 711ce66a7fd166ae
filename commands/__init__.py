"""One module per subcommand of `tiled-video-vae`."""
