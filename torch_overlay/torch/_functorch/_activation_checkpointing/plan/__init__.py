"""Decide what a step keeps, recomputes and moves. All of it is pure, on plain data.

A wrong plan costs time and nothing else, since the pager makes every step fit.
``timeline`` and ``hiding`` serve any script. The rest divides the room among compiled
graphs, in these terms:

call      One forward of a compiled graph, with its backward. It is *waiting* between
          the two, and then *holds* its saved tensors.
moment    A stretch of a step, named by the calls that are waiting and the pass that is
          running.
resident  The demand at the start of a step: parameters, optimizer state and the like.
load      A number proportional to a graph's activations at some input sizes.
frontier  A graph's plans that no other beats in both memory and time.
share     The plan that a graph gets once the step's room is divided.
mix       Some calls of a repeated block run its share, and the rest its first compile.
"""
