"""The exact gradient of a graph's input, in bounded memory: the backward pass recomputes the network tile by tile."""
