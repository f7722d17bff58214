"""The process that isolated runs are forked from imports this, to save their time."""

import gc
import importlib

from torch._dynamo import lookup_backend, trace_rules


# What a first compile imports and looks up.
for name in (
    "networkx",
    "torch._functorch._activation_checkpointing.planner",
    "torch._functorch._activation_checkpointing.step_limit",
    "torch._inductor.compile_fx",
    "torch._inductor.lowering",
    "torch.export._trace",
):
    importlib.import_module(name)
lookup_backend("aot_eager")
trace_rules.get_torch_obj_rule_map()

# Nothing so far is a run's tensor, so no collection need go through it.
gc.collect()
gc.freeze()
