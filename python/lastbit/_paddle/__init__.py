"""Paddle config lines: the function that a line calls, valid values for it, and its reference."""

from lastbit._paddle.line import Line

__all__ = ["Line"]
