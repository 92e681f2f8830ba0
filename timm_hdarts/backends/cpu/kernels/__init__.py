"""The Numba kernels. Each processes one image, whose activations fit in the cache, and takes only int64 arguments.

Activations are stored as [block][pixel][lane]. Tiles may extend past the end of a row or block; the planner pads the
buffers, and no kernel uses those results. Parameter names have the same meaning in all kernels:

    *_ptr          An address in bytes. Optional ones are 0 when absent.
    x_ptr          The stored input, before its normalization.
    bn_ptr         The input's BatchNorm coefficients (see `compiler.layout`).
    block_count    The number of channel blocks.
    block_stride   The distance between channel blocks, in vectors.
    row_stride     The distance between rows, in vectors.
    accumulate     Whether to add to the output instead of overwriting it.
"""
