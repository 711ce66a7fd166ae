"""LTX-Video and LTX-2, with the diffusion decoder of LTX-2.5."""
