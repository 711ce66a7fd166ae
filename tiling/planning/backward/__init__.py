"""Planning a forward pass together with its backward pass, which computes the network again in overlapping tiles."""
