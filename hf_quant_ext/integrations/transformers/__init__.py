"""Our quantizers, and what else we add to transformers."""
