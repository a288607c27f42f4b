"""GGUF, the one file that llama.cpp and Ollama run."""

from .container import GgufContainer
from .own import GgufExporter
from .template import TemplateExporter

__all__ = ["GgufContainer", "GgufExporter", "TemplateExporter"]
