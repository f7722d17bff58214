"""Under ``_sync_decision_cross_ranks``, fail every rank if one fails, so none hangs."""

import torch.distributed as dist
from torch._dispatch.python import no_python_dispatcher
from torch._functorch import config
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._mode_utils import no_dispatch

from ..graphs.joint import JointGraph
from ..graphs.nodes import is_collective
from ..peak_limit import PeakLimitError


def exchanges_plans(joint: JointGraph) -> bool:
    return (
        config._sync_decision_cross_ranks
        and dist.is_available()
        and dist.is_initialized()
        and dist.get_world_size() > 1
        and any(is_collective(node.target) for node in joint.graph.nodes)
    )


def first_error_of_any_rank(
    joint: JointGraph, error: PeakLimitError | None
) -> PeakLimitError | None:
    """This rank's ``PeakLimitError``, or else another's, or else None."""
    if not exchanges_plans(joint):
        return error
    errors: list[PeakLimitError | None] = [None] * dist.get_world_size()
    # See _without_python_dispatcher in partitioners.py.
    with no_dispatch(), no_python_dispatcher(), unset_fake_temporarily():
        dist.all_gather_object(errors, error)
    for rank, theirs in enumerate(errors):
        if error is None and theirs is not None:
            details = f"{theirs.details}\nThat is on rank {rank}."
            return type(theirs)(theirs.limit, theirs.lowest, details)
    return error
