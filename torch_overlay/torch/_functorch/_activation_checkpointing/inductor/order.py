"""Keep Inductor's fusions from undoing the order that a plan was made for."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor.virtualized import V

from ..constraints.random_ops import is_random
from .benchmarks import has_limit, without_autotuning
from .fusion import is_running_sum
from .outline import outline_slices


# Keys of a module's ``meta``: whether matmuls, and random ops, keep their order.
_KEEPS_ORDER, _KEEPS_DRAWS = "keeps_planned_order", "keeps_random_order"
# And whether it was cut under a limit. The backward's thread may not see the config.
_HAS_LIMIT = "has_memory_limit"


def _extern_places(scheduler: Any) -> list[int]:
    return sorted(node.min_order for node in scheduler.nodes if node.is_extern())


def _pulls_extern_kernel_ahead(scheduler: Any, a: Any, b: Any) -> bool:
    first, second = sorted((a, b), key=lambda node: node.min_order)
    needed = map(scheduler.name_to_node.get, second.ancestors - first.ancestors)
    return any(
        node is not None and node.is_extern() and node.min_order > first.min_order
        for node in needed
    )


class _OrderKeepingChoices:
    """Inductor's choices, less the fusions that would move work across a matmul.

    Two layers' recomputation often reads one tensor, such as a rotary table. Fusing
    those two kernels drags the second layer's matmuls ahead of the first layer's
    backward, and then both layers are alive at once.
    """

    def __init__(self, choices: Any) -> None:
        self._choices = choices
        self._extern_places = functools.cache(_extern_places)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._choices, name)

    def _stores_early(self, scheduler: Any, a: Any, b: Any) -> bool:
        """Whether fusing would keep the later loop's results alive across a matmul."""
        first, second = sorted((a, b), key=lambda node: node.min_order)
        rank = functools.partial(bisect.bisect, self._extern_places(scheduler))
        is_across = rank(first.max_order) < rank(second.min_order)
        return is_across and not second.is_reduction()

    def can_fuse_horizontal(self, scheduler: Any, a: Any, b: Any, *args: Any) -> bool:
        return self._choices.can_fuse_horizontal(scheduler, a, b, *args) and not (
            _pulls_extern_kernel_ahead(scheduler, a, b)
            or self._stores_early(scheduler, a, b)
        )

    def can_fuse_vertical(self, scheduler: Any, a: Any, b: Any, *args: Any) -> bool:
        allowed = self._choices.can_fuse_vertical(scheduler, a, b, *args)
        return allowed and not _pulls_extern_kernel_ahead(scheduler, a, b)


def _keep_matmuls_in_place(graph: torch.fx.Graph) -> None:
    """Stop Inductor from merging a matmul into a much later add, as an ``addmm``.

    The matmul's operands would stay alive until then. The two gradients of a weight
    that is used twice are added a whole layer or more apart.
    """
    aten = torch.ops.aten
    matmuls = graph.find_nodes(op="call_function", target=aten.mm.default)
    for matmul, following in itertools.pairwise(matmuls):
        (user, *others), value = matmul.users or [None], matmul.meta["val"]
        if user is None or others or user.target is not aten.add.Tensor:
            continue
        if following < user and not value._has_symbolic_sizes_strides:
            with graph.inserting_after(matmul):
                force = torch.ops.prims.inductor_force_stride_order.default
                stored = graph.call_function(force, (matmul, list(value.stride())))
            stored.meta["val"] = value
            user.replace_input_with(matmul, stored)


def _store_running_sums(graph: torch.fx.Graph) -> None:
    """Stop Inductor from inlining a sum into several users, where that keeps its terms.

    It would hold up to four terms of a residual stream's gradient, and not their sum.
    """
    for node in filter(is_running_sum, graph.nodes):
        node.meta["inductor_realize_to_strides"] = True


def mark_passes(
    forward: torch.fx.GraphModule, backward: torch.fx.GraphModule, is_planned: bool
) -> None:
    """Mark a forward and a backward, cut under a budget or limit, for planned_order.

    The marks go on the modules because a backward is compiled later, when it first
    runs. ``is_planned`` says whether the peak planner chose what they save.
    """
    forward.meta[_KEEPS_ORDER] = backward.meta[_KEEPS_ORDER] = is_planned
    backward.meta[_HAS_LIMIT] = has_limit()
    forward.meta[_KEEPS_DRAWS] = sum(map(is_random, forward.graph.nodes)) > 1


@contextlib.contextmanager
def planned_order(module: torch.fx.GraphModule) -> Iterator[None]:
    """Inductor compiles ``module`` in this. With no mark or limit it does nothing."""
    keeps_order, keeps_draws = map(module.meta.get, (_KEEPS_ORDER, _KEEPS_DRAWS))
    with contextlib.ExitStack() as stack:
        if module.meta.get(_HAS_LIMIT) or has_limit():
            stack.enter_context(without_autotuning())
        if keeps_order:
            for part in (*outline_slices(module), module):
                _keep_matmuls_in_place(part.graph)
                _store_running_sums(part.graph)
                part.recompile()
        if keeps_draws:
            # Inductor's reordering depends on what is saved. If it swapped two random
            # ops, they would draw other numbers than under the default plan.
            options = {"reorder_for_peak_memory": False, "reorder_for_locality": False}
            stack.enter_context(torch._inductor.config.patch(options))
        if keeps_order or keeps_draws:
            # Other fusions give other code, which must not share a cache entry.
            tag = f"{torch.compiler.config.cache_key_tag} in planned order"
            stack.enter_context(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]
            stack.enter_context(V.set_choices_handler(_OrderKeepingChoices(V.choices)))  # type: ignore[arg-type]
        yield
