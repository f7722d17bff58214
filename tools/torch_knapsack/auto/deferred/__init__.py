"""Large tensors that cost no memory, because they are only ever computed in slices.

An op that makes a very large result from small operands returns a ``Deferred`` tensor,
which holds a recipe in place of its values. An op with another large result adds to the
recipe. An op with a small result runs the recipe, a slice at a time.

All this happens below autograd, which builds the graph that it always does. The ops of
the backward arrive here like any others, and are deferred and sliced in the same way.

step    One ATen op of a recipe.
leaf    An ordinary tensor that a recipe reads. It is copied before any write to it.
origin  A step whose operands are all leaves.
sink    A step whose results are wanted now.
cut     Where a tensor holds the axis along which a recipe is sliced.
way     How one step runs on slices: the cuts of its operands and results.
read    To give a deferred tensor its memory and its values. It is then paged.

``origins`` starts a recipe, ``recording`` adds to it, and ``running`` runs it along the
axis that ``planning`` has found.

NOTE [Who can meet a deferred tensor]

Until it is read its storage is empty, so no kernel may get its address.

- Every op comes to ``__torch_dispatch__``, in any thread and under any mode.
- ``tensor`` overrides the methods that reach the memory, such as ``data_ptr``.
- ``handing_out`` reads what is passed to an extension, TorchScript, export or DLPack.
- ``gates`` reads a gradient before it reaches a node that is not one of PyTorch's own.
- ``origins`` starts no recipe in a kernel, an extension, a compiled graph or a trace.
"""
