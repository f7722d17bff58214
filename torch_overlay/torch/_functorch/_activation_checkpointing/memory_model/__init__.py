"""Simulate the memory of a joint graph under a plan. Independent of torch and FX.

A *buffer* is one storage, and a *plan* names the buffers that the forward saves. An op
is *redone* if the backward recomputes it. ``other_calls`` is the number of other calls
of the same graph that have run their forward, and so also hold their saved buffers.
"""
