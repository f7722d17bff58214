"""At the end of a step, adjust to what it has shown of the allocator and the host."""

import torch

from ..memory.allocator import retries_of
from ..memory.pager import Pager
from ..memory.pages import Place


# The first steps make the optimizer's state, and move what later ones recompute.
_SETTLED = 4
# After each step in which the allocator stalls, this share of the limit is added to the
# reserve, for at most so many steps.
_MORE_RESERVE, _MOST_STALLS = 0.025, 6


class Upkeep:
    def __init__(self) -> None:
        self._retries = self._stalls = 0

    def end_step(self, pager: Pager, steps: int, level: int) -> None:
        """Widen the reserve if need be. ``level`` is the highest of the step."""
        if pager.device.type == "cpu" or pager.policy.limit is None:
            return
        if level > pager.limit.size:
            # Something allocates where no mode sees it, and will do so again.
            pager.lower_target(min(level - pager.target, pager.limit.size // 16))
        before, self._retries = self._retries, retries_of(pager.device)
        is_stalled = self._retries > before and steps > 1
        if is_stalled and pager.policy.reserve is None and self._stalls < _MOST_STALLS:
            self._stalls += 1
            pager.lower_target(int(_MORE_RESERVE * pager.limit.size))
        if steps > _SETTLED:
            return
        with pager.lock:
            idle = pager.link.host.take_idle_slabs()
            if idle and steps == _SETTLED:
                _unpin(pager, idle)


def _unpin(pager: Pager, slabs: list[int]) -> None:
    torch.accelerator.synchronize(pager.device.index)  # a kernel may still use them
    for page in pager.ledger.live():
        if page.place is Place.RESIDENT and (storage := page()) is not None:
            vars(storage).pop("_host_memory", None)
    pager.link.host.give_back(slabs)
    if pager.device.type == "cuda":  # or PyTorch's own cache would keep them pinned
        torch._C._host_emptyCache()
