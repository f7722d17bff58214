"""One graph's way through the compiler, and how it becomes part of the step."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch._guards import CompileContext, TracingContext

from ...graphs.autograd_nodes import in_backward
from .controller import Controller
from .graphs import Compile, StepGraph


class GraphFacts(NamedTuple):
    """What the step needs to know of a traced graph before it is planned."""

    # The same whenever Dynamo traces the same graph again, in any process.
    identity: str
    device: torch.device
    has_checkpoint: bool


@dataclass
class CompileRecord:
    """What the compile cache keeps beside the code.

    An entry whose record the planner has not filled in is never used.
    """

    environment: object
    facts: GraphFacts | None = None
    compile: Compile | None = None


@dataclass
class StepRequest:
    """The state of one compile that runs under a step limit, or for a step's report."""

    has_limit: bool
    # See NOTE [Calls under saved-tensor hooks]. ``is_set_aside`` is set once the graph
    # has been found to have a backward, and has been given the default plan.
    is_hooked: bool
    controller_for: Callable[[torch.device], Controller | None]
    # The process's settings that decide which kernels run.
    environment: object
    may_use_the_cache: bool
    is_set_aside: bool = False
    # The planner's answer, if the graph is part of the step.
    answer: tuple[Controller, Compile] | None = None
    # For the planner to fill in. It is set once the graph has been traced.
    record: CompileRecord | None = None
    # The latest record that the cache was allowed to use.
    offered: CompileRecord | None = None

    def join(self, controller: Controller, facts: GraphFacts) -> StepGraph:
        if (graph := controller.graphs.get(facts.identity)) is None:
            name = str(CompileContext.current_compile_id() or "unknown")
            graph = StepGraph(name, controller.job)
            controller.plans.add_graph(facts.identity, graph)
        is_ddp = getattr(TracingContext.try_get(), "ddp_optimizer_ctx", None)
        graph.can_mix &= is_ddp is None and self.has_limit
        # A reentrant checkpoint's first run has no gradients, so it compiles later.
        graph.has_checkpoint |= facts.has_checkpoint or in_backward()
        return graph


current_request: ContextVar[StepRequest | None] = ContextVar("request", default=None)
