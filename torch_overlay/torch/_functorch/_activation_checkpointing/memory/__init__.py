"""The pager: it keeps a process's tensors within a limit, whatever the script does.

The pager moves *storages*, not tensors. To evict one, it copies the bytes to host
memory that the device's kernels can address, and swaps the storage's pointer for that
memory's. Every tensor and view follows, with its identity, device, hooks and version. A
kernel that meets an evicted storage computes the right values, only slowly. So nothing
here needs a plan, a compiler or any knowledge of the script.

page      The pager's record of one storage.
resident  Of a page: its bytes are in the device's own memory.
evict     To move a page to the host: to pinned memory, or from a CPU to a mapped file.
fetch     To move a page back.
pinned    Of a page: it may not move for now, since something has its address.
fixed     Of a page: it may never move again.
level     The bytes that the process holds on the device now.
demand    The level if nothing had been evicted.
target    The limit less its reserve. The pager keeps the level within the target.
room      The target less the level, and less what running ops are about to allocate.

NOTE [When a page may move]

A swap is wrong if anything still uses the old address. These are all the ways in which
something comes by an address, and what is done about each:

- An op that is running, in any thread. ``mode`` pins its operands.
- Python code that has called ``data_ptr()``. ``addresses`` pins the page for a while.
- A C++ extension that has taken an address and then calls an op. ``addresses`` finds it
  on the native stack, and then no page moves during that op.
- A kernel that is queued on some stream. ``link`` orders each move after all streams.
- NumPy, DLPack, another process, a collective, a CUDA graph or a sparse tensor. These
  keep the address for good, so the page is fixed.
"""
