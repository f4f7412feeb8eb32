"""The built-in export formats."""

from muster.inference.formats import litert, onnx_file, saved_model

__all__ = ["litert", "onnx_file", "saved_model"]
