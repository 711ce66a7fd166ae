"""Our own GPU programs for the norm and the sum, which NVRTC compiles."""
