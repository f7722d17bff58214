"""Recompute in eager mode: note the ATen ops of a forward, and replay some of them.

Autograd builds the graph that it always does, and the script's Python runs once. When
the pager needs room, saved tensors are freed, the cheapest to rebuild first. The
backward gets each of them back by running the ops that made it, with the same bits.

tape    The ops of one call of a block, or of the code between two blocks.
block   A module that its model repeats, such as a transformer's layer.
note    The record of one op on a tape.
buffer  The contents of one storage, between two writes. A view is a layout on a buffer.
drop    To free a saved buffer that its notes can rebuild.

NOTE [Why a replay gives the same bits]

- Only ATen ops are noted, and only with gradients on. The results of custom ops, of an
  ``autograd.Function``, of a compiled graph and of kernels that add in no fixed order
  are kept. A random op is replayed from its generator's state, and every op under the
  settings that it first ran with. See ``notes``.
- A buffer hears of a write to its storage before it happens, from the pager's mode or
  from ``data_ptr()``. It then lets go of the storage, or copies it. An op is not noted
  if NumPy, or anything else that has the address, could write to an operand.
- A C++ extension can write with no sign at all. So checksums are compared in each
  block's first call, and in the call after one that ran a new op. See ``recording``.
- A hook on a saved tensor turns off autograd's check for edits in place, so ``saved``
  makes that check itself.
"""
