"""Buffers, the ops between them, and the memory of a schedule. Nothing of FX."""
