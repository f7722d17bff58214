"""Helpers for the FX graphs that the partitioner works on."""
