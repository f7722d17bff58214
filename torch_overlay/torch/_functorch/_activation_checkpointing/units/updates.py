"""Run an optimizer's step within the limit: whole if it fits, and else in pieces."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import optim

from ..memory.pager import Pager
from .optimizers import is_divisible, needs_of
from .pieces import least_needs, step_in_pieces


# Pieces take at most this share of the room that is left. Larger ones gain little.
_PIECES_SHARE = 0.5
# While anything is evicted, pieces take this share of the target, whatever the room.
# Each step is then cut alike, so the guide can foresee it.
_PAGED_SHARE = 1 / 16


class Update(NamedTuple):
    """The bytes that a divisible optimizer's step adds."""

    new_state: int
    # Its temporaries: in the smallest pieces, and whole.
    least: int
    whole: int


def coming_update(optimizer: optim.Optimizer, pager: Pager) -> Update | None:
    """What the optimizer's step will add; None if it cannot run in pieces."""
    if not is_divisible(optimizer, pager.device):
        return None
    state, whole = needs_of(optimizer)
    return Update(state, min(least_needs(optimizer), whole), whole)


def run_update(
    optimizer: optim.Optimizer,
    step: Callable[..., object],
    pager: Pager,
    update: Update,
) -> None:
    room = 0 if pager.policy.limit == "lowest" else pager.room - update.new_state
    if update.whole <= room and not pager.ledger.evicted:
        step(optimizer)
        return
    is_paged = (pager.ledger.evicted or room < 0) and pager.policy.limit != "lowest"
    size = pager.target * _PAGED_SHARE if is_paged else room * _PIECES_SHARE
    with torch.no_grad():
        step_in_pieces(optimizer, step, pager, int(size))
