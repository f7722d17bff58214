"""Search a memory model for plans. Independent of FX. Start reading at ``frontier``.

frontier   The Pareto frontier: the plans that no other beats in both peak and time.
cut point  A place in the forward at which every live buffer is saved.
fill       Save more buffers, to recompute less, while the peak stays under a limit.
evict      Save fewer buffers, the cheapest to recompute first, to get under a limit.
"""
