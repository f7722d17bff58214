"""Compiled graphs under the step limit: they recompute where that beats paging.

A graph is compiled before the next one is seen, and before anyone knows how often it is
called. So its *first compile* is a guess: the default plan if there is ample room, and
otherwise one that holds little. ``recorder`` measures a step, ``plans`` divides the
room, and ``controller`` has the graphs that gain compiled once more, for their share.
The package ``plan`` defines the other terms.
"""
