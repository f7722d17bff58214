"""The memory and the time that one op takes.

A kernel's *workspace* is the memory that it allocates and frees within one call. To
*probe* a kernel is to run it on made-up operands and measure it.
"""
