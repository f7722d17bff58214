"""Run the ops around a large tensor a slice at a time, so that it never exists whole.

``axes`` knows along which axes each op may be sliced. ``spans`` finds the ops in which
large tensors are born and die, and ``rewrite`` repeats those once for each slice.
"""
