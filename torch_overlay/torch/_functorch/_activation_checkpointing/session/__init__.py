"""``step_memory_limit``: one limit for all that a process holds on its device.

A ``Session`` exists while the limit is set. It owns the pagers, their dispatch mode and
every hook, and ``close`` removes them all. ``unseen`` covers what passes no mode, and
``pace`` tells the user what paging costs.
"""
