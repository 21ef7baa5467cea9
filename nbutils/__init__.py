"""Streaming fixes for PyTorch out-of-memory failures. Import from a subpackage, such as `nbutils.memory`."""

__all__: list[str] = []
