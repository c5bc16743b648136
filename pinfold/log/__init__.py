"""The record of what a run tried: writing it, reading it, and showing it."""
