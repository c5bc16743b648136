"""Checks on the new content of a file that mixes harmless state with settings that run code."""
