"""Once this is imported, Inductor's C++ kernels compile without optimizing.

The tests check which buffers Inductor makes, and never time its kernels. A test file
that is run by itself, as check_patches.py does, gets the usual flags.
"""

from torch._inductor import cpp_builder


_usual_flags = cpp_builder._get_optimization_cflags


def _flags(*args, **kwargs):
    compiler, linker = _usual_flags(*args, **kwargs)
    return [*compiler, "O0", "g0"], linker


cpp_builder._get_optimization_cflags = _flags
