"""Reading VAE files into named tensors, whatever their container and naming."""
