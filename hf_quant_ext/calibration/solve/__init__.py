"""Finds a block's quantized weights from its inputs."""
