"""A kernel's backward pass as a problem of its own, whose outputs are gradients."""
