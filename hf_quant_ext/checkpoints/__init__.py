"""Between a model and its files: which stored tensors belong to which layer, and what is said about them."""
