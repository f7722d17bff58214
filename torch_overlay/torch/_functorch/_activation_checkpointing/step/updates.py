"""Run an optimizer's step within the limit: whole if it fits, and else in pieces."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import optim

from ..graphs.autograd_nodes import in_backward
from .allocator import has_room
from .link import HostFullError
from .measured import Update
from .optimizers import needs_of, why_indivisible
from .parking import forget_loans
from .pieces import least_needs, step_in_pieces
from .plans import Plans
from .settings import UNMEASURED_SHARE


# Pieces take at most this share of the room that is left. Larger ones gain little.
_PIECES_SHARE = 0.5


@contextlib.contextmanager
def explaining_a_full_host() -> Iterator[None]:
    try:
        yield
    except HostFullError as error:
        raise HostFullError(
            f"step_memory_limit has to move optimizer state off the device, but {error}"
        ) from error.__cause__


class Updates:
    def __init__(self, plans: Plans) -> None:
        self._plans, self._observer = plans, plans.observer
        self._store, self._device = plans.observer.store, plans.observer.device

    def _level(self) -> int:
        """A CPU cannot be read during a backward, or under the script's profiler."""
        unread = 0 if self._observer.read() else self._observer.trainable_bytes
        return self._observer.level + unread

    def _guess_allowance(self, working: int = 0) -> None:
        """With no plan yet, the next step is taken to need what this one has so far.

        The optimizer's step itself needs ``working`` bytes.
        """
        plans, observer = self._plans, self._observer
        stateless = observer.level - self._store.count().on_device
        peaks = [stateless + working]
        steps = [*plans.history.measured[-1:], *filter(None, [observer.step])]
        peaks += [step.stateless_peak for step in steps]
        if in_backward():  # its fullest moment may be yet to come
            compiles = (
                c for g in plans.graphs.values() for c in g.live_compiles(False)
            )
            peaks += [stateless + compile.plan.peak for compile in compiles]
        room = plans.limit.target - (1 + UNMEASURED_SHARE) * max(peaks)
        self._store.allowance = 0 if plans.limit.wants_lowest else max(room, 0)

    def lacks_room(self, optimizer: optim.Optimizer) -> bool:
        """Whether the device itself, not only the limit, is too small for its step."""
        observer, store = self._observer, self._store
        if not observer.read():
            return False
        state, size = needs_of(optimizer, self._device, True)
        size += state
        if why_indivisible(optimizer, self._device) is None:
            least = least_needs(optimizer, store.may_park)
            size = min(size, least + state * (not store.may_park))
        size -= store.count().on_device
        is_over = observer.level + size > self._plans.limit.size
        return size > 0 and is_over and not has_room(self._device, observer.level, size)

    def _room(self) -> int:
        limit, level = self._plans.limit, self._level()
        if not limit.is_set:
            return limit.size
        return 0 if limit.wants_lowest else limit.target - level

    def run(self, optimizer: optim.Optimizer, step: Callable[..., object]) -> bool:
        """True if it has stepped in pieces. If not, the caller runs ``step`` whole.

        Either way, the caller calls ``finish`` next.
        """
        plans, observer, store = self._plans, self._observer, self._store
        store.note(optimizer)
        room, (new, whole) = self._room(), needs_of(optimizer, self._device, True)
        is_roomy = new + whole <= room and store.is_idle() and not observer.recorder
        if is_roomy or why_indivisible(optimizer, self._device) is not None:
            return False
        forget_loans()
        least = least_needs(optimizer, store.may_park)
        if plans.current is None and plans.limit.is_set:
            self._guess_allowance(min(least, whole))
        if plans.graphs:
            observer.mark("update", None, update=Update(new, least, whole))
        before, parked = store.count()
        with explaining_a_full_host(), torch.no_grad():
            stays = before + new <= store.allowance and not store.parked_by(optimizer)
            stays &= new + min(least, whole) <= room
            reserved = {} if stays else store.arrange(optimizer, room - least)
            new -= sum(buffer.nbytes for row in reserved.values() for buffer in row)
            room -= new + parked - store.count().parked
            if whole <= max(room, least) and not (
                reserved or store.parked_by(optimizer)
            ):
                return False
            # Inside a backward, they would be measured as part of a compiled pass.
            room = 0 if in_backward() else int(room * _PIECES_SHARE)
            step_in_pieces(optimizer, step, self._device, room, reserved)
        return True

    def finish(self, optimizer: optim.Optimizer) -> None:
        self._store.note(optimizer)
        if self._plans.graphs:
            self._observer.mark("updated", None)
