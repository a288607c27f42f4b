"""What would fit a machine, and what making it would take, from a checkpoint's headers alone."""
