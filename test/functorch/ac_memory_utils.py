# Owner(s): ["module: functorch"]
"""Memory models built by hand."""

from torch._functorch._activation_checkpointing.memory_model.graph import (
    MemoryGraph,
    Op,
    Phase,
)


def add_op(graph, phase, inputs, size, **fields):
    """Append an op with one result, and return that buffer."""
    outputs = graph.add_outputs([size])
    graph.ops.append(Op(phase, tuple(inputs), outputs, **fields))
    return outputs[0]


def chain(sizes, costs=None, gradient=1, **first_op):
    """Layers in a row. The backward of each reads its result, as that of tanh does.

    Returns the graph, and each layer's result. The loss and its tangent take no bytes.
    """
    graph = MemoryGraph()
    value, tangent = graph.add_input(), graph.add_input()
    layers = []
    for size, cost in zip(sizes, costs or [1] * len(sizes)):
        fields = {"cost": cost, "flops": cost, **({} if layers else first_op)}
        layers.append(value := add_op(graph, Phase.FORWARD, [value], size, **fields))
    graph.results = frozenset([add_op(graph, Phase.FORWARD, [value], 0)])
    graph.tangents = frozenset([tangent])
    for layer in reversed(layers):
        tangent = add_op(graph, Phase.BACKWARD, [tangent, layer], gradient)
    graph.gradients, graph.savable = frozenset([tangent]), frozenset(layers)
    return graph, layers
