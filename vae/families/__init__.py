"""One module per architecture: recognise it from shapes, and build its graphs."""
