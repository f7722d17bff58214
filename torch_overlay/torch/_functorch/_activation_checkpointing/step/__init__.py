"""``step_memory_limit``: one limit for all that a training step holds on its device.

A graph is compiled before the next one is seen, and before anyone knows how often it is
called. So each graph first gets a lean plan. ``recorder`` measures a step of those,
``choosing`` divides the room that is left, and ``controller`` has Dynamo recompile the
graphs that gain. The lean compiles are kept, for steps that differ from the plan.

call      One forward of a compiled graph, with its backward. It is *waiting* between
          the two, and then *holds* its saved tensors.
moment    A stretch of a step, named by the calls that are waiting and the pass that is
          running. The limit has to hold at every moment.
level     The bytes of all tensors on the device, now.
resident  The level at the start of a step: parameters, optimizer state and the like.
load      A number proportional to a graph's activations at some input sizes.
lean      Of a plan: with a low peak, and holding little. Its speed comes second.
frontier  A graph's plans that no other beats in both memory and time.
mix       Some calls of a repeated block run its share, and the rest run lean.
loose     Of a saved tensor: no compiled call holds it. Eager code has saved it, or it
          is a call's input or result.
parked    Of optimizer state: on the host, but for the piece that is being updated.
allowance The bytes of loose tensors, or of state, that may stay on the device.
floor     The bytes that a new run needs to get through its first steps.
share     The plan that a graph gets once the step's room is divided.
target    The limit less its reserve. Plans are made for the target.
inherited Of a plan: from the job's run before, and not yet checked by this run's steps.
surprise  A call that the step's plan did not foresee, or finds the device fuller than
          planned. The rest of that step runs lean, and offloads if it has to.
"""
