"""Logits that cost nothing unless they are read.

A head returns a ``Deferred`` tensor, which holds a *recipe* in place of its values: the
head's input and weights, and the ops done since. An op with a large result adds to the
recipe. An op with a small result, such as a loss or an ``argmax``, runs the recipe as
one compiled graph, which the planner slices. Any other op *reads* the tensor: its
values are computed eagerly, and from then on it stands for that ordinary tensor.
"""
