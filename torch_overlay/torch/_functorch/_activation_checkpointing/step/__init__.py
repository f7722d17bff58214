"""``step_memory_limit``: one limit for all that a training step holds on its device.

A graph is planned before the next one is seen, and before anyone knows how often it is
called. So each graph first compiles *lean*: with a low peak, and holding little between
its passes. ``timeline`` records a step of those, ``sharing`` divides the room that is
left among the graphs, and ``controller`` has Dynamo compile again those that gain.
"""
