"""Devices of a chosen size, whose memory is counted from outside the product.

``meter`` counts and caps the CPU's tensors, and ``sim`` is an accelerator with no
hardware. Both need Linux and a compiler. Only tests and benchmarks use them.
"""
