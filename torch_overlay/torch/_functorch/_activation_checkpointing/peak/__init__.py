"""The plans of one graph, and the choice among them for a limit on its peak.

A *plan* is the set of tensors that the forward saves. The *default plan* is the one
that the partitioner makes at a budget of 1. The *frontier* is the plans that no other
beats in both peak and time. A *lean* plan has a low peak, and holds little between its
forward and its backward.
"""
