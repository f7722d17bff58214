"""Run the ops around a large tensor a slice at a time, so that it never exists whole.

A *span* is a set of ops that create and consume large tensors, and that can all be
sliced along one axis. A *loop* is the ops of a span that run together for each slice:
a span has one in each pass, or a single one in the forward that does the work of both.
A *rule* is one way to slice one op. A *shift* drops a few rows from an end of the axis,
as ``logits[:, :-1]`` does.

``axes`` has the rules, ``spans`` finds the spans, and ``rewrite`` unrolls their loops.
"""
