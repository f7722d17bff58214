"""The dispatch mode through which the pagers see every op."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from fractions import Fraction
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import (
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
    TorchDispatchMode,
)

from .addresses import leases
from .calls import OpCall
from .generators import draws
from .kernels import (
    run_for_the_jit_tracer,
    run_plainly,
    run_under,
    with_numbers_as_tensors,
    without_the_jit_tracer,
)
from .ledger import has_plain_dispatch, is_dense, storage_of
from .limits import Policy
from .ops import Facts, facts_of, needs_of, tensors_in, written_by
from .overflow import in_halves
from .pager import Pager, this_thread
from .pages import Place


CPU = torch.device("cpu")
# A ``foreach`` op with no room runs on parts of at most this share of the target.
_FOREACH_SHARE = 1 / 16
_LIFT_FRESH = torch.ops.aten.lift_fresh.default
_RECORD_STREAM = torch.ops.aten.record_stream.default
_SPARSE_PARTS = {
    torch.sparse_coo: "_values _indices",
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), "values col_indices"),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), "values row_indices"),
}
_UNLOCKED = contextlib.nullcontext()
# Functions that may put an ``OpCall`` off. Each returns a stand-in for its result, or
# else NotImplemented. They are asked only about results of at least _WORTH_DEFERRING of
# the target.
deferrers: list[Callable[[OpCall], Any]] = []
_WORTH_DEFERRING = 1 / 16
# Not None inside a function that the script has compiled.
compiled_frames_callback = eval_frame.get_eval_frame_callback


def hidden_from_dynamo(function: Any, with_callees: bool = True) -> Any:
    """Like ``torch.compiler.disable``, but it costs nothing and imports nothing."""
    action = eval_frame._FrameAction
    callees = action.SKIP if with_callees else action.DEFAULT
    strategy = eval_frame._FrameExecStrategy(action.SKIP, callees)
    if isinstance(function, FunctionType):
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


@functools.cache
def _has_devices(kind: str) -> bool:
    # Unlike ``is_available``, this does not keep a forked child from using CUDA.
    return torch.get_device_module(kind).device_count() > 0


class Pagers:
    """One pager for each device that the limit applies to.

    That is each accelerator that has a tensor. It is the CPU only if there is no
    accelerator, or if the script trains on the CPU and leaves the accelerator empty.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy, self.by_device = policy, dict[torch.device, Pager]()
        self._lock, self._trains_on_cpu = threading.RLock(), False
        # In a forked child, the parent's pagers. They are kept alive, since freeing
        # their memory would call the accelerator.
        self._of_the_parent: list[Pager] = []

    def __iter__(self) -> Iterator[Pager]:
        return iter(list(self.by_device.values()))

    def follow(self, policy: Policy) -> None:
        self.policy = policy
        for pager in self:
            pager.follow(policy)

    def leave_to_the_parent(self) -> bool:
        """In a forked child, set the accelerators' pagers aside. False if none."""
        if CPU not in self.by_device:
            self._of_the_parent += self.by_device.values()
            self.by_device.clear()
        return bool(self._of_the_parent)

    def _limits_the_cpu(self) -> bool:
        if self.by_device or isinstance(self.policy.limit, Fraction):
            return self._trains_on_cpu and not self.by_device
        accelerator = torch._C._accelerator_getAccelerator()
        is_alone = accelerator is None or not _has_devices(accelerator.type)
        return is_alone or self._trains_on_cpu

    def of(self, device: torch.device) -> Pager | None:
        if (pager := self.by_device.get(device)) is not None:
            return pager
        if self._of_the_parent:
            return None
        if device.type == "cpu":
            if device.index is not None:
                return self.of(CPU)
            if not self._limits_the_cpu():
                return None
        elif (
            (accelerator := torch._C._accelerator_getAccelerator()) is None
            or device.type != accelerator.type
            or not _has_devices(device.type)
        ):
            return None
        elif device.index is None:
            index = torch.accelerator.current_device_index()
            return self.of(torch.device(device.type, index))
        with self._lock:
            if device not in self.by_device:
                pager = Pager(device, self.policy)
                if (cpu := self.by_device.pop(CPU, None)) is not None:
                    cpu.close()
                self.by_device[device] = pager
            return self.by_device[device]

    def training_on(self, device: torch.device) -> Pager | None:
        self._trains_on_cpu |= device.type == "cpu"
        return self.of(device)


class PagingMode(TorchDispatchMode):
    """Runs each op through a pager. It is the lowest mode, so it sees the real ops."""

    supports_higher_order_operators = True

    def __init__(self, pagers: Pagers) -> None:
        super().__init__()
        # None once it is closed. Other threads may still have it on their stacks.
        self.pagers: Pagers | None = pagers

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import Dynamo, which takes seconds

    def _restack(self, change: Callable[[list[Any]], list[Any]]) -> None:
        """Edit this thread's stack of modes, which ``change`` gets lowest first.

        ``__enter__`` would put the mode on top, and tell all of PyTorch that a mode is
        on.
        """
        count = torch._C._len_torch_dispatch_stack()
        modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)]
        for mode in change(modes[::-1]):
            if (key := getattr(mode, "_mode_key", None)) is None:
                torch._C._push_on_torch_dispatch_stack(mode)
            elif torch._C._get_dispatch_mode(key) is None:
                torch._C._set_dispatch_mode(mode)

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        self._restack(lambda modes: [self, *modes])
        # ``torch.tensor`` then builds on the CPU, and its copy to the device is seen.
        before = torch._C._only_lift_cpu_tensors()
        torch._C._set_only_lift_cpu_tensors(True)
        try:
            yield
        finally:
            torch._C._set_only_lift_cpu_tensors(before)
            self._restack(lambda modes: [mode for mode in modes if mode is not self])

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Inside the mode's own handler, have it see ops again."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _run(
        self, pagers: Pagers, op: Any, facts: Facts, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        tensors = tensors_in(args)
        if len(tensors) < len(facts.takes_no_numbers):
            args = with_numbers_as_tensors(facts.takes_no_numbers, args, tensors)
        if kwargs:
            tensors += tensors_in(kwargs.values())
        device = kwargs.get("device") or CPU
        for tensor in tensors:
            if not tensor.is_cpu and (own := tensor.device) != device:
                if device.type == "cpu":
                    device = own
                else:
                    _bring_back(pagers, tensor)
        pager = pagers.of(device)
        if facts.is_composite and all(map(is_dense, tensors)):
            return run_under(self, op, device.type if tensors else "cpu", args, kwargs)
        with draws if facts.is_seeded else _UNLOCKED:
            if pager is None:
                return run_plainly(op, facts, args, kwargs, tensors)
            call = pagers, pager, op, facts, args, kwargs, tensors
            if (tape := this_thread.tape) is None:
                return self._run_paged(*call)
            this_thread.tape = None  # it is not to see the ops inside this one
            try:
                return tape.run(*call[1:-1], functools.partial(self._run_paged, *call))
            finally:
                this_thread.tape = tape

    def _run_paged(
        self,
        pagers: Pagers,
        pager: Pager,
        op: Any,
        facts: Facts,
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[Tensor],
    ) -> Any:
        if op is _LIFT_FRESH:
            for lifted in pager.pages_of(tensors):
                if lifted.place is Place.FOREIGN:  # ``from_numpy`` has made it
                    lifted.is_fixed = True
        if facts.written or facts.keeps_addresses:
            # A collective's schema does not say which of its operands it writes.
            written = (
                tensors if facts.keeps_addresses else written_by(facts, args, kwargs)
            )
            for tensor in (part for whole in written for part in _dense_parts(whole)):
                page = pager.ledger.pages.get(id(storage_of(tensor)))
                if page is not None and page.watchers:
                    with self.again():
                        page.before_write()
        if leases.launching:
            leases.launching = []
        if leases.held:
            leases.end_if_the_node_has()
        if facts.is_foreach and len(args[0]) > 1:
            results = needs_of(op, facts, args, kwargs, tensors).results
            is_large = results > max(pager.room, _FOREACH_SHARE * pager.target)
            is_whole = pager.is_lowest or (
                pager.ledger.evicted and not pager.works_in_place
            )
            if pager.may_move and (is_large or is_whole):
                half = functools.partial(self._run, pagers, op, facts)
                return in_halves(half, args, kwargs)
        if op is _RECORD_STREAM:
            with pager.lock:
                pager.link.note_stream(args[1])
                if any(p.place is Place.EVICTED for p in pager.pages_of(tensors)):
                    return None  # an allocator may reject memory that is not its own
        call = OpCall(self, pager, op, facts, args, kwargs, tensors)
        is_large = call.results > _WORTH_DEFERRING * pager.target
        for defer in deferrers if is_large or pager.policy.limit == "lowest" else ():
            if (result := defer(call)) is not NotImplemented:
                return result
        return call.run()

    @hidden_from_dynamo
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        pagers, kwargs = self.pagers, kwargs or {}
        if torch._C._get_tracing_state() is not None:
            # That tracer is on only for the few ops that it does not record itself.
            result = run_for_the_jit_tracer(self, op, args, kwargs)
            if result is NotImplemented:
                with without_the_jit_tracer():
                    return self.__torch_dispatch__(op, types, args, kwargs)
            return result
        # Only a tracer's modes can be further down, and their tensors take no memory.
        is_traced = torch._C._len_torch_dispatch_stack()
        if types and not is_traced and not all(map(has_plain_dispatch, types)):
            return NotImplemented  # a subclass turns it into ops on plain tensors
        with torch._C.DisableTorchFunction():
            if is_traced or pagers is None:
                return op(*args, **kwargs)
            if (facts := facts_of(op)).is_view:
                if facts.takes_no_numbers and not isinstance(args[0], Tensor):
                    args = with_numbers_as_tensors(facts.takes_no_numbers, args, [])
                return op(*args, **kwargs)
            return self._run(pagers, op, facts, args, kwargs)


@contextlib.contextmanager
def without_the_scripts_modes() -> Iterator[None]:
    """For ops that the script has not asked for. A FLOP counter must not count them."""
    with contextlib.ExitStack() as stack:
        while not isinstance(_get_current_dispatch_mode(), PagingMode | None):
            stack.enter_context(_pop_mode_temporarily())
        yield


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    """The tensor itself, or if it is sparse, the tensors that hold its data."""
    names = _SPARSE_PARTS.get(tensor.layout)
    return [tensor] if names is None else [getattr(tensor, n)() for n in names.split()]


def _bring_back(pagers: Pagers, tensor: Tensor) -> None:
    """Fetch the source of a copy between two accelerators, which may need that."""
    if (pager := pagers.by_device.get(tensor.device)) is not None:
        for page in pager.pages_of([tensor]):
            pager.fetch(page)
