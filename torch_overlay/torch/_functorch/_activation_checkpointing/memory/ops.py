"""What the pager has to know of an op: what it may write, and what it will allocate."""

import contextlib
import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree

from .ledger import is_dense, storage_of


# PyTorch's own kernels. Those of any other namespace are a library's or the script's.
_BUILT_IN = re.compile(
    r"_?(aten|prims?|c10d\w*|dtensor|fsdp|inductor\w*|mkl\w*|onednn|profiler|quantized\w*"
    r"|sparse|symm_mem)$"
)
# These read an operand many times, so using it in place would be very slow.
_REREADING = re.compile(
    r"(::|_)(add)?b?mm(_|$)|baddbmm|linear|conv|attention|rnn|lstm|cdist|euclidean|linalg"
)
# These commonly take a workspace as large as their operands and results together.
_HUNGRY = re.compile(
    r"conv|logsumexp|sort|median|quantile|unique|cdist|euclidean|linalg|fft|rnn|lstm"
)
_KEEPS_ADDRESSES = re.compile(r"c10d|symm_mem|_sparse_\w*tensor")
_RESIZES = re.compile(r"resize|::set_$|fused_moving_avg")
# These write their running statistics, though their schemas do not say so.
_BATCH_NORM = re.compile(
    r"(native|cudnn|miopen)_batch_norm$|batch_norm_(gather|update)"
)
_MOST_SIGNATURES = 2**15


class Facts(NamedTuple):
    """What is known of an op from its schema. The defaults fit a higher-order op."""

    is_view: bool = False
    is_aten: bool = False
    # Whether its kernel belongs to a library or to the script.
    is_custom: bool = False
    # Whether its kernel only calls other ops. The mode meets these in inference mode.
    is_composite: bool = False
    is_pointwise: bool = False
    is_foreach: bool = False
    # Whether it may draw random numbers, and whether it is known to.
    is_random: bool = True
    is_seeded: bool = False
    rereads: bool = True
    is_hungry: bool = True
    keeps_addresses: bool = False
    may_resize: bool = False
    # Whether it returns tensors that are not its operands.
    allocates: bool = True
    # The position and the name of each argument that it writes.
    written: tuple[tuple[int, str], ...] = ()
    # The positions at which a mode may be given a number that the op does not take.
    takes_no_numbers: tuple[int, ...] = ()


def is_custom(function: Any) -> bool:
    """Whether it is an op of a library's, or of the script's."""
    name = getattr(function, "_qualified_op_name", None) or getattr(
        function, "_name", ""
    )
    is_op = isinstance(function, (OpOverload, OpOverloadPacket))
    return is_op and not _BUILT_IN.match(name.partition("::")[0])


def has_kernel(op: OpOverload, key: DispatchKey) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@functools.cache
def backend_key(kind: str) -> DispatchKey:
    is_private = kind == torch._C._get_privateuse1_backend_name()
    name = "PrivateUse1" if is_private else torch._C._dispatch_key_for_device(kind)
    return getattr(DispatchKey, name)


def _is_composite(op: OpOverload) -> bool:
    own = DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd
    return has_kernel(op, DispatchKey.CompositeImplicitAutograd) and not any(
        has_kernel(op, key) for key in own
    )


@functools.cache
def facts_of(op: Any) -> Facts:
    if not isinstance(op, OpOverload) or not torch._C._dispatch_has_kernel(op.name()):
        return Facts(is_view=isinstance(op, OpOverload))
    schema, is_own = op._schema, is_custom(op)
    name, is_composite = schema.name, not is_own and _is_composite(op)
    is_batch_norm = bool(_BATCH_NORM.search(name))
    written = tuple(
        (place, argument.name)
        for place, argument in enumerate(schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (is_batch_norm and argument.name.startswith("running_"))
    )
    has_out = any(argument.is_out for argument in schema.arguments)
    is_attention = "attention" in name
    return Facts(
        is_view=op.namespace == "profiler"
        or (torch.Tag.inplace_view in op.tags and not _RESIZES.search(name))
        or (op.is_view and not (is_composite or is_own or "lift_fresh" in name)),
        is_aten=op.namespace == "aten",
        is_custom=is_own,
        is_composite=is_composite,
        is_pointwise=torch.Tag.pointwise in op.tags,
        is_foreach=name.startswith("aten::_foreach_"),
        is_random=is_own
        or is_attention
        or torch.Tag.nondeterministic_seeded in op.tags,
        is_seeded=torch.Tag.nondeterministic_seeded in op.tags,
        rereads=is_own or bool(_REREADING.search(name)),
        is_hungry=is_own or bool(_HUNGRY.search(name)),
        keeps_addresses=bool(_KEEPS_ADDRESSES.search(name)),
        may_resize=bool(written) and (has_out or is_own or bool(_RESIZES.search(name))),
        allocates=any(
            "Tensor" in str(result.type) and result.alias_info is None
            for result in schema.returns
        ),
        written=written,
        takes_no_numbers=tuple(
            place
            for place, argument in enumerate(schema.arguments[:2])
            if str(argument.type) == "Tensor" and not argument.kwarg_only
            if not torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
        ),
    )


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found


def written_by(
    facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Tensor]:
    places = facts.written
    return tensors_in(args[i] if i < len(args) else kwargs.get(n) for i, n in places)


@dataclass
class Needs:
    """The bytes that calls of one op with one signature allocate."""

    results: int
    # What they take only while they run.
    workspace: int
    is_measured: bool = False
    has_run: bool = False
    # The size to which each written tensor's storage grows, if that can be known.
    sizes_after: tuple[int, ...] = ()
    # What the guide has found their kernels to compute.
    work: Any = None


_needs: dict[object, Needs] = {}


def _signature(values: Iterable[Any], facts: Facts) -> tuple[Any, ...]:
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            if value.layout is not torch.strided or value.is_nested:
                parts.append(value.numel())
                continue
            parts += value.shape, value.dtype, value.is_contiguous()
            if facts.may_resize and (storage := storage_of(value)) is not None:
                parts += storage.nbytes(), value.storage_offset()
        elif isinstance(value, (list, tuple)):
            is_sizes = value and type(value[0]) is int and facts.is_aten
            is_plain = is_sizes and not facts.is_foreach
            parts.append(tuple(value) if is_plain else _signature(value, facts))
        elif isinstance(value, (int, float)):
            # A learning rate changes at every step, and changes no size.
            is_operand = facts.is_pointwise or facts.is_foreach or not facts.is_aten
            parts.append(type(value) if is_operand else value)
        elif isinstance(value, (str, torch.dtype, torch.device)):
            parts.append(value)
    return tuple(parts)


def on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Run an ATen op on tensors with no data. Returns its result, and its arguments."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return None
        if isinstance(value, torch.device):
            return torch.device("meta")
        if not isinstance(value, Tensor):
            return value
        size = value.untyped_storage().nbytes()
        storage = torch.empty(size, dtype=torch.uint8, device="meta").untyped_storage()
        tensor = torch.empty(0, dtype=value.dtype, device="meta")
        return tensor.set_(storage, value.storage_offset(), value.shape, value.stride())

    args, kwargs = pytree.tree_map(stand_in, (args, kwargs))
    if any(argument.name == "pin_memory" for argument in op._schema.arguments):
        kwargs = {**kwargs, "device": torch.device("meta"), "pin_memory": False}
    return op(*args, **kwargs), args, kwargs


def _pointwise_needs(facts: Facts, args: Any, tensors: list[Tensor]) -> Needs:
    """An upper bound for a pointwise op. Its meta kernel takes 100 times as long."""
    shape = functools.reduce(torch._C._infer_size, (t.shape for t in tensors))
    large = [t for t in tensors if t.dim()] or tensors
    dtype = functools.reduce(torch.promote_types, (t.dtype for t in large))
    if not (dtype.is_floating_point or dtype.is_complex):
        has_floats = any(isinstance(value, float) for value in args)
        dtype = torch.float32 if has_floats and dtype.itemsize < 4 else dtype
    # A CPU's kernel first converts the operands that have another type.
    converted = sum(t.numel() for t in large if t.is_cpu and t.dtype != dtype)
    results = math.prod(shape) * dtype.itemsize * facts.allocates
    return Needs(results, converted * dtype.itemsize)


def _storage_bytes(tensors: Iterable[Tensor]) -> list[int]:
    return [0 if (s := storage_of(t)) is None else s.nbytes() for t in tensors]


def _predicted(
    op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
) -> Needs:
    facts = facts_of(op)
    dense = list(filter(is_dense, tensors))
    sizes = [t.numel() * t.element_size() for t in dense]
    # Where the results' sizes depend on the data, they are taken to be an operand's.
    needs = Needs(max(sizes, default=0) * facts.allocates, 0)
    if facts.is_aten and len(dense) == len(tensors):
        # Whatever is wrong with the arguments, the real kernel will say it.
        with contextlib.suppress(Exception):
            if facts.is_pointwise and not facts.may_resize:
                return _pointwise_needs(facts, args, tensors)
            if facts.is_foreach:
                needs.results = sum(t.nbytes for t in args[0]) * facts.allocates
                needs.results *= "norm" not in op.name() and "_max." not in str(op)
            elif facts.allocates or facts.may_resize:
                result, *arguments = on_meta(op, args, kwargs)
                needs.results = (
                    sum(_storage_bytes(tensors_in([result]))) * facts.allocates
                )
                needs.sizes_after = tuple(_storage_bytes(written_by(facts, *arguments)))
    if facts.is_hungry:
        needs.workspace = sum(sizes) + needs.results
    elif not facts.is_foreach:  # many kernels copy an operand that is not contiguous
        is_strided = (not (t.is_contiguous() or _is_transposed(t)) for t in dense)
        needs.workspace = sum(size for size, copies in zip(sizes, is_strided) if copies)
    return needs


def _is_transposed(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.mT.is_contiguous()


def needs_of(
    op: Any, facts: Facts, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
) -> Needs:
    """What such a call allocates. ``OpCall`` corrects the record once one has run."""
    # ``facts_of`` keeps every op alive, and an op's own hash is slow.
    key = id(op), _signature((*args, *kwargs.values()) if kwargs else args, facts)
    if (needs := _needs.get(key)) is None:
        if len(_needs) > _MOST_SIGNATURES:
            _needs.clear()
        needs = _needs[key] = _predicted(op, args, kwargs, tensors)
    return needs
