"""The scales of activations and of the key-value cache, and the layers whose activations must stay wide."""
