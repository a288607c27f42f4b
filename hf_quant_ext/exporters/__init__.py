"""One exporter for each container that is not a transformers folder. An exporter only writes."""

from .base import Exporter, Rounding
from .gguf import GgufExporter
from .mlx import MlxExporter

# By the name that `convert` takes.
EXPORTERS: dict[str, type[Exporter]] = {"gguf": GgufExporter, "mlx": MlxExporter}

__all__ = ["EXPORTERS", "Exporter", "GgufExporter", "Rounding"]
