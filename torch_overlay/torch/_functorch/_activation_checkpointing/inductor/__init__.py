"""What Inductor makes of a plan: its fusions, their order, and the real memory.

A *loop* is an op that Inductor generates code for. It is *inlined* if it is computed
inside its users and never stored. Any other op, such as a matmul, is an *extern
kernel*. The *wrapper* is the generated Python that allocates buffers and calls kernels.
"""
