"""One exporter for each container that is not a transformers folder. An exporter only writes."""

from .base import Exporter, Rounding
from .gguf import GgufContainer, GgufExporter, TemplateExporter
from .mlx import MlxExporter

# By the name that `convert` takes.
EXPORTERS: dict[str, type[GgufExporter | MlxExporter]] = {"gguf": GgufExporter, "mlx": MlxExporter}

__all__ = ["EXPORTERS", "Exporter", "GgufContainer", "GgufExporter", "MlxExporter", "Rounding", "TemplateExporter"]
