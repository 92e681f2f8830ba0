"""The Triton kernels. None uses atomic additions, so results are bitwise reproducible.

Activations are stored as [block][image][row][column][lane], so the neighbors of a pixel are at constant offsets.

A kernel's parameters are `descriptor_ptr` and `descriptor_stride` (see `descriptors`), then `<space>_ptr` for each
address space that it uses (see `scheduler.AddressSpace`), then its compile-time options.
"""
