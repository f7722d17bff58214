"""Keep a parameter's optimizer state on the host, where a script can still use it."""

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import optim, Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..warn import warn_once
from .link import HostFullError, is_on_host, laid_out_like, link_of
from .optimizers import is_sharded, local, size_of, with_local


# The state of a smaller parameter is not worth a copy's fixed cost.
_SMALLEST = 2**12


def is_parked(value: object) -> bool:
    return is_dense(value) and is_on_host(local(value).untyped_storage())


def is_dense(value: object) -> bool:
    part = local(value)
    return type(part) is Tensor and part.layout == torch.strided


def is_parkable(param: Tensor) -> bool:
    return size_of(param) >= _SMALLEST


def elementwise(param: Tensor, state: Any) -> Iterator[tuple[Any, Tensor]]:
    """The entries of ``state`` that can be parked. None is fetched to find that out."""
    if isinstance(state, dict) and is_parkable(param):
        for key, value in list(dict.items(state)):
            if is_dense(value) and value.shape == param.shape:
                yield key, value


class _Pickled:
    """Loads as a tensor on ``device``, without this module and with weights_only."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        self._arguments = tensor, tensor.dtype, str(device), False

    def __reduce__(self) -> tuple[Any, ...]:
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, self._arguments


def _has_views(tensor: Tensor) -> bool:
    storage = local(tensor).untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # its own, and ``storage``


class ParkedState(dict[Any, Any]):
    """One parameter's state, of which some tensors are on the host.

    A script that reads one gets it on the device, as it expects. The tensor is *lent*:
    it goes back when another parameter's state is read, or at the next compiled call.
    So a loop over all of the state needs room for only a little of it. A CPU needs no
    lending, since it can use a mapped file as it is.
    """

    def __init__(self, state: dict[Any, Any], device: torch.device) -> None:
        super().__init__(dict.items(state))
        self.device, self._held = device, set[Any]()

    def __getitem__(self, key: Any) -> Any:
        if self.device.type != "cpu" and is_parked(super().__getitem__(key)):
            take_back_loans(but=self)
            try:
                self.fetch(key)
                _loans.append((weakref.ref(self), key))
            except torch.OutOfMemoryError:
                warn_once(  # most readers can do with the host's tensor
                    "The script reads more optimizer state at once than the device has "
                    "room for, so step_memory_limit gives it some tensors on the CPU."
                )
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def copy(self) -> dict[Any, Any]:
        return {key: self[key] for key in self}

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def __setitem__(self, key: Any, value: Any) -> None:
        self._held.discard(key)
        super().__setitem__(key, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        rows = dict.items(self)
        plain = ((k, _Pickled(v, self.device) if is_parked(v) else v) for k, v in rows)
        return OrderedDict, (), None, None, plain

    def fetch(self, key: Any) -> None:
        if is_parked(value := super().__getitem__(key)):
            with torch.inference_mode(False):
                tensor = torch.empty_like(local(value), device=self.device)
                link_of(self.device).copy(tensor, local(value)).wait()
                self[key] = with_local(value, tensor)

    def _is_shared(self, key: Any) -> bool:
        """Whether anything but a checkpoint refers to that tensor, or to its memory."""
        if (value := super().__getitem__(key)) in _in_checkpoints:
            # ``swap_tensors`` allows no other user, and no weak reference but ours.
            is_alone = value._use_count() == weakref.getweakrefcount(value) == 1
            return _has_views(value) or not is_alone
        original = weakref.ref(value)
        super().__setitem__(key, value.detach())
        del value
        if (value := original()) is not None:
            super().__setitem__(key, value)
            return True
        return _has_views(super().__getitem__(key))

    def is_held(self, key: Any) -> bool:
        """Whether ``park`` has failed on it, and would fail again."""
        if key in self._held and not self._is_shared(key):
            self._held.discard(key)
        return key in self._held

    def _is_on_device(self, key: Any) -> bool:
        value: Any = super().get(key)
        return is_dense(value) and value.device == self.device and not is_parked(value)

    def park(self, key: Any) -> bool:
        """False if the script holds the tensor, so that a move would free nothing."""
        if not self._is_on_device(key):
            return True
        with torch.inference_mode(False):
            if self._is_shared(key):
                self._held.add(key)
                return False
            value, link = super().__getitem__(key), link_of(self.device)
            host = laid_out_like(link.allocate(size_of(value)), local(value))
            link.copy(host, local(value)).wait()
            link.synchronize()
            if _in_checkpoints.pop(value, False):
                torch.utils.swap_tensors(value, host)
            else:
                self[key] = with_local(value, host)
        return True


# State tensors that are also in a ``state_dict``, which a script often keeps for good.
# When one is parked, that ``state_dict`` gets the host's tensor too.
_in_checkpoints = WeakIdKeyDictionary()
_loans: list[tuple[weakref.ref[ParkedState], Any]] = []


def take_back_loans(but: ParkedState | None = None) -> None:
    for loan in _loans[::-1]:
        state = loan[0]()
        try:
            if state is None or (state is not but and state.park(loan[1])):
                _loans[:] = [other for other in _loans if other is not loan]
        except HostFullError:
            return  # they stay on the device, where the level shows them


def forget_loans() -> None:
    """What is lent now counts as any other state on the device."""
    _loans.clear()


def note_checkpoint(state: object) -> None:
    """One parameter's ``state`` is in a ``state_dict``."""
    for value in dict.values(state) if isinstance(state, dict) else ():
        if type(value) is Tensor:
            _in_checkpoints[value] = True


def _with_plain_dicts(_: optim.Optimizer, saved: dict[str, Any]) -> None:
    """A ``state_dict`` has the host's tensors, so saving it takes no device memory."""
    for index, state in saved["state"].items():
        if isinstance(state, ParkedState):
            saved["state"][index] = dict(dict.items(state))
        note_checkpoint(state)


def watch_saving(optimizer: optim.Optimizer) -> None:
    if _with_plain_dicts not in optimizer._optimizer_state_dict_post_hooks.values():
        optimizer.register_state_dict_post_hook(_with_plain_dicts, prepend=True)


def parked_state(optimizer: optim.Optimizer, param: Tensor) -> ParkedState:
    watch_saving(optimizer)
    if not isinstance(state := optimizer.state[param], ParkedState):
        state = optimizer.state[param] = ParkedState(state, param.device)
    return state


def unpark(optimizer: optim.Optimizer, param: Tensor) -> None:
    state = parked_state(optimizer, param)
    for key in list(state):
        state.fetch(key)
    optimizer.state[param] = dict(dict.items(state))


def load_parked(param: Tensor, saved: Any) -> dict[Any, Tensor]:
    """The tensors of a ``saved`` state that are not on the device, parked.

    ``load_state_dict`` would put all of them there at once. The next step of the
    optimizer brings back as many as there is room for.
    """
    parked, link = {}, link_of(param.device)
    for key, value in elementwise(param, saved):
        is_away = value.device != param.device or is_parked(value)
        if is_away and is_sharded(value) == is_sharded(param):
            dtype = param.dtype if param.is_floating_point() else value.dtype
            like = torch.empty_like(local(value), dtype=dtype, device="meta")
            host = laid_out_like(link.allocate(like.nbytes), like)
            parked[key] = with_local(param, host.copy_(local(value).detach()))
    return parked
