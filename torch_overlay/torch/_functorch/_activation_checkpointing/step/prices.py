"""The seconds that moving tensors off the device, and back, adds to a step."""

import math
from typing import NamedTuple


# A backward takes about twice as long as its forward.
_FORWARD_SHARE = 1 / 3
# Even a hidden copy competes for the device's memory, and is charged this share.
_NEVER_HIDDEN = 0.1


class LinkRates(NamedTuple):
    """By default, so slow that a move is only ever the last resort."""

    # Bytes per second, in one direction.
    bandwidth: float = 1e-9
    # The host's seconds for starting and ending the copies of one call.
    overhead: float = 0
    # Whether copies run beside the compute, and beside those in the other direction.
    overlaps: bool = False
    # The most bytes that the host should be given where moving is not the only way.
    room: float = math.inf

    def of_saved(self, size: float, compute: float = 0, calls: int = 1) -> float:
        """Out during a forward, and back during a backward.

        ``compute`` is the time of both passes, if the copies may run beside them.
        """
        copy, compute = size / self.bandwidth, compute if self.overlaps else 0
        hiding = compute * _FORWARD_SHARE, compute * (1 - _FORWARD_SHARE)
        waits = sum(max(copy - hidden, _NEVER_HIDDEN * copy) for hidden in hiding)
        return waits + calls * self.overhead if size else 0

    def of_state(self, size: float) -> float:
        """In and out again during the optimizer's step, which hides next to nothing."""
        return size / self.bandwidth * (1 if self.overlaps else 2)


# Like the rates of ``kernels.costs``, these are fixed so that plans are repeatable. The
# first is about 60% of the 32 GB/s of PCIe 4 with 16 lanes, and the second a slow disk.
ACCELERATOR_LINK = LinkRates(20e9, 500e-6, overlaps=True)
FILE_LINK = LinkRates(0.2e9, 500e-6)
