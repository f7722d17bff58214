"""The parts of a step that can trade time for memory in a better way than by paging.

An optimizer can step in pieces, and a compiled graph can recompute what it would save.
"""
