"""What it costs to do without each of a tape's saved buffers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...graphs.sizes import TensorSpec
from ...kernels.calls import KernelCall
from ...kernels.costs import call_flops, call_seconds, launch_seconds
from ...memory_model.graph import BufferId, MemoryGraph, Op, Phase
from ...search.ladder import ladder_of, Rung
from .buffers import Buffer, Layout, View
from .notes import Note


class Prices(NamedTuple):
    """A tape's ladder. Tapes with the same ops scale it by the bytes that they save."""

    # A rung's buffers are places in the tape's list of saved ones.
    rungs: list[Rung]
    size: int
    # The FLOPs and the estimated seconds of all the tape's notes.
    flops: int
    seconds: float
    # Whether most of its FLOPs are in 16 bits.
    is_half: bool


def _kernel_call(note: Note, device: torch.device) -> KernelCall:
    def spec(layout: Layout) -> TensorSpec:
        return TensorSpec(tuple(layout.shape), layout.stride, layout.dtype, device)

    def described(value: Any) -> Any:
        if isinstance(value, View):
            return spec(value.layout)
        if isinstance(value, (list, tuple)):
            return tuple(map(described, value))
        return None if isinstance(value, (torch.Tensor, torch.Generator)) else value

    args, kwargs = note.arguments(list(map(described, note.values)))
    results = tuple(spec(result.layout) for result in note.results)
    one_or_all = results[0] if len(results) == 1 else results
    return KernelCall(note.op, tuple(args), tuple(kwargs.items()), one_or_all)


def prices_of(
    notes: Sequence[Note], saved: Sequence[Buffer], device: torch.device
) -> Prices:
    """Search the ladder, in a memory model of the notes.

    The real backward is not known yet. The model's just reads the saved buffers, the
    last one first.
    """
    graph, ids = MemoryGraph(), dict[int, BufferId]()
    # An accelerator's launches overlap with its kernels.
    hidden, half_flops = launch_seconds(device) * (device.type != "cpu"), 0
    for note in notes:
        call = _kernel_call(note, device)
        flops = call_flops(call)
        inputs = {ids[n] for view in note.operands if (n := view.buffer.number) in ids}
        made = [b for result in note.results if (b := result.buffer()) and b.maker]
        outputs = graph.add_outputs(buffer.size for buffer in made)
        ids.update(zip((buffer.number for buffer in made), outputs))
        cost = call_seconds(call, flops, fused=False) - hidden
        half_flops += flops * any(s.dtype.itemsize <= 2 for s in call.operands()[:1])
        graph.ops.append(
            Op(Phase.FORWARD, tuple(sorted(inputs)), outputs, 0, flops, cost)
        )
    flops, seconds = sum(op.flops for op in graph.ops), sum(op.cost for op in graph.ops)
    places = {ids[buffer.number]: BufferId(n) for n, buffer in enumerate(saved)}
    graph.ops += (Op(Phase.BACKWARD, (buffer,), ()) for buffer in reversed(places))
    graph.savable = frozenset(places)
    rungs = [
        rung._replace(buffers=tuple(map(places.__getitem__, rung.buffers)))
        for rung in ladder_of(graph)
    ]
    return Prices(rungs, graph.bytes_of(places), flops, seconds, 2 * half_flops > flops)
