"""Predicts a distributed training step, tunes its optimizer, and runs the winner."""

from stepcast._core import version as __version__

__all__ = ["__version__"]
