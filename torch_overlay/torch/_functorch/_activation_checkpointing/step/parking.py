"""Keep a parameter's optimizer state on the host, where a script can still use it."""

import operator
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import optim, Tensor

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
    """Loads as a tensor on ``device``, with or without this module."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        self._tensor, self._device = tensor, device

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("to", self._device), (self._tensor,)


class ParkedState(dict[Any, Any]):
    """One parameter's state, of which some tensors are on the host.

    A script that reads one gets it on the device, as it expects. The tensor is *lent*:
    it goes back when another parameter's state is read, or at the next compiled call.
    So a loop over all of the state needs room for only a little of it. A CPU needs no
    lending, since it can use a mapped file as it is.
    """

    def __init__(self, state: dict[Any, Any], device: torch.device) -> None:
        super().__init__(dict.items(state))
        self.device = device

    def __getitem__(self, key: Any) -> Any:
        if self.device.type != "cpu" and is_parked(super().__getitem__(key)):
            take_back_loans(but=self)
            try:
                self.fetch(key)
                _loans.append((weakref.ref(self), key))
            except torch.OutOfMemoryError:
                pass  # most readers can do with the host's tensor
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

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        rows = dict.items(self)
        plain = {k: _Pickled(v, self.device) if is_parked(v) else v for k, v in rows}
        return dict, (plain,)

    def fetch(self, key: Any) -> None:
        if is_parked(value := super().__getitem__(key)):
            with torch.inference_mode(False):
                tensor = torch.empty_like(local(value), device=self.device)
                link_of(self.device).copy(tensor, local(value)).wait()
                self[key] = with_local(value, tensor)

    def _is_shared(self, key: Any) -> bool:
        """Whether anything else refers to that tensor, or to its memory."""
        value = super().__getitem__(key)
        original, self[key] = weakref.ref(value), value.detach()
        del value
        if (value := original()) is not None:
            self[key] = value
            return True
        storage = local(super().__getitem__(key)).untyped_storage()
        return torch._C._storage_Use_Count(storage._cdata) > 2  # it, and ``storage``

    def park(self, key: Any) -> bool:
        """False if the script holds the tensor, so that a move would free nothing."""
        if not is_dense(super().get(key)) or is_parked(super().get(key)):
            return True
        with torch.inference_mode(False):
            if self._is_shared(key):
                return False
            value, link = super().__getitem__(key), link_of(self.device)
            host = laid_out_like(link.allocate(size_of(value)), local(value))
            link.copy(host, local(value)).wait()
            link.synchronize()
            self[key] = with_local(value, host)
        return True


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


def _with_plain_dicts(_: optim.Optimizer, saved: dict[str, Any]) -> None:
    """A ``state_dict`` has the host's tensors, so saving it takes no device memory."""
    for index, state in saved["state"].items():
        if isinstance(state, ParkedState):
            saved["state"][index] = dict(dict.items(state))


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
