"""The parts of a recipe: its steps, and the ordinary tensors that they read."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import fx, Tensor, UntypedStorage
from torch._functorch._activation_checkpointing.memory.ops import facts_of
from torch._functorch._activation_checkpointing.units.tape.buffers import (
    copy_of,
    layout_of,
)
from torch._functorch._activation_checkpointing.units.tape.settings import (
    Chosen,
    settings_for,
)
from torch.utils import _pytree as pytree

from ..process import pager_of
from .computing import one_at_a_time


_MOST_FORMS = 2**12


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """An op's arguments, with ``function`` applied to each tensor, leaf or value."""
    if isinstance(value, (Tensor, Leaf, Value)):
        return function(value)
    if isinstance(value, (list, tuple)):
        return [mapped(function, item) for item in value]
    if isinstance(value, dict):
        return {name: mapped(function, item) for name, item in value.items()}
    return value


class Leaf:
    """An ordinary tensor that a recipe reads. A tape may drop it, and rebuild it."""

    is_a_copy = False

    def __init__(self, tensor: Tensor) -> None:
        storage, layout = tensor.untyped_storage(), layout_of(tensor)
        self._hold(layout.on(storage))
        self.meta = layout.on(UntypedStorage(storage.nbytes(), device="meta"))
        # An expanded tensor has fewer bytes than it seems to.
        self.key, self.size = id(storage), min(tensor.nbytes, storage.nbytes())
        self.is_parameter, pager = False, pager_of(tensor.device)
        for page in pager.pages_of([tensor]) if pager else ():
            self.is_parameter = page.is_a_weight
            if not page.can_change_unseen:
                page.watch(weakref.ref(self))
                return
        self()  # a write could go unseen

    def _hold(self, tensor: Tensor) -> None:
        self._get: Callable[[], Tensor] = lambda: tensor

    def register_hooks(self, pack: Any, unpack: Any) -> None:
        self._get = functools.partial(unpack, pack(self.tensor))

    @property
    def tensor(self) -> Tensor:
        return self._get()

    def __call__(self) -> None:
        """Called before a write to its storage. It copies what is still needed."""
        with one_at_a_time:
            tensor, self.is_a_copy = self.tensor, True
            if tensor.nbytes < tensor.untyped_storage().nbytes():
                self._hold(tensor.clone())
            else:
                self._hold(layout_of(tensor).on(copy_of(tensor.untyped_storage())))
        if (pager := pager_of(tensor.device)) is not None:
            with pager.lock:
                pager.link.join()  # any stream may read the copy


class Value(NamedTuple):
    """One result of a step."""

    step: Step
    index: int = 0  # type: ignore[assignment]

    @property
    def meta(self) -> Tensor:
        return self.step.form.results[self.index]


Operand = Leaf | Value


class Form(NamedTuple):
    """What the calls of one op with the same shapes have in common."""

    # For the table of rules.
    node: fx.Node
    # Tensors with no data, and where they are among what the op returns.
    results: list[Tensor]
    structure: Any
    # What the table has answered.
    rules: dict[Any, Any]


_forms: dict[Any, Form | None] = {}


def _key(value: Any) -> Any:
    if isinstance(value, (Leaf, Value)):
        value = value.meta
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    # A temperature may change at every step, and changes no shape.
    return float if isinstance(value, float) else (type(value), value)


def _new_form(op: Any, args: Any, kwargs: dict[str, Any]) -> Form | None:
    graph = fx.Graph()

    def placeholder(operand: Any) -> fx.Node:
        like = operand if isinstance(operand, Tensor) else operand.meta
        node = graph.placeholder("operand")
        node.meta["val"] = torch.empty_strided(
            like.shape, like.stride(), dtype=like.dtype, device="meta"
        )
        return node

    if any(argument.name == "pin_memory" for argument in op._schema.arguments):
        kwargs = {**kwargs, "device": torch.device("meta"), "pin_memory": False}
    with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        args, kwargs = mapped(placeholder, (args, kwargs))
        node = graph.call_function(op, tuple(args), kwargs)
        args, kwargs = fx.node.map_arg((args, kwargs), lambda node: node.meta["val"])
        try:
            node.meta["val"] = op(*args, **kwargs)
        except Exception:  # the real op will raise it, or else needs real values
            return None
    results, structure = pytree.tree_flatten(node.meta["val"])
    is_plain = results and all(isinstance(result, Tensor) for result in results)
    return Form(node, results, structure, {}) if is_plain else None


def form_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Form | None:
    """The shapes of a call's results; None if they depend on the operands' values."""
    key = op, _key(args), _key(tuple(kwargs.items())), torch.get_default_dtype()
    if key not in _forms:
        if len(_forms) > _MOST_FORMS:
            _forms.clear()
        _forms[key] = _new_form(op, args, kwargs)
    return _forms[key]


class Step:
    """One op of a recipe. Its arguments have a leaf or a value for each tensor."""

    # If its indices come from a mask: a ``cuts.Counts``.
    counts: Any = None
    # The same step with the softmaxes behind it taken apart, once that has been needed.
    apart: Step | None = None

    def __init__(
        self,
        op: Any,
        args: Any,
        kwargs: dict[str, Any],
        form: Form,
        device: torch.device,
    ) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.form, self.device = form, device
        # Such as TF32 and the default dtype, which the script may change meanwhile.
        is_cpu = device.type == "cpu"
        self.settings = Chosen(settings_for(is_cpu, facts_of(op).rereads, True))
        # Its results that ``running`` keeps, and its cuts in each ``ties.Grid``.
        self.kept: dict[int, Tensor] = {}
        self.grids: dict[Any, set[Any]] = {}
        self.operands: list[Operand] = []
        mapped(self.operands.append, (args, kwargs))
        earlier = [each.step for each in self.operands if isinstance(each, Value)]
        self.depth: int = 1 + max((step.depth for step in earlier), default=0)
        # The elements of the largest result so far.
        self.largest: int = max(
            [form.results[0].numel(), *(s.largest for s in earlier)]
        )
        leaves = [
            o for o in self.operands if isinstance(o, Leaf) and not o.is_parameter
        ]
        # The elements of the largest tensor, but for parameters, that an origin reads.
        seeds = [step.seed for step in earlier]
        seeds = seeds or [leaf.size // leaf.meta.itemsize for leaf in leaves]
        self.seed: int = max(seeds, default=0)
        # The most matmuls in a row, which every run has to repeat.
        self.products: int = max((step.products for step in earlier), default=0)
        self.products += facts_of(op).rereads
        # The bytes of each leaf so far, but for parameters, by its storage.
        self.held: dict[int, int] = {leaf.key: leaf.size for leaf in leaves}
        for step in earlier:
            self.held.update(step.held)

    @staticmethod
    def of(op: Any, device: torch.device, /, *args: Any, **kwargs: Any) -> Value:
        """The value of a new step, for an op with one result and valid arguments."""
        if (form := form_of(op, args, kwargs)) is None:
            raise AssertionError(f"{op} does not take these arguments")
        return Value(Step(op, args, kwargs, form, device))

    def arguments(self, operands: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The step's arguments, with ``operands`` in place of its own."""
        given = iter(operands)
        return mapped(lambda _: next(given), (self.args, self.kwargs))
