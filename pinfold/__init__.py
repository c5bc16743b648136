"""A sandbox for whole AI agent processes."""

__version__ = "0.1.0"
