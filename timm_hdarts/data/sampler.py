"""The order of the images in an epoch."""

import numpy as np

from timm_hdarts.errors import InputError


def derive_seed(*parts: int) -> int:
    """Every random draw is seeded by its position in the run, so a checkpoint needs no generator state."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0] >> np.uint64(1))


class DistributedBatchSampler:
    """The images of each step. `batch_size` is the total over all `world_size` processes."""

    def __init__(self, image_count: int, batch_size: int, rank: int = 0, world_size: int = 1) -> None:
        if image_count < 2 * world_size:
            raise InputError(f"a batch needs at least 2 images per process, but there are only {image_count} images")
        if batch_size % world_size or batch_size < 2 * world_size:
            raise InputError(
                f"the batch size is shared among {world_size} process(es), so it must be a multiple of "
                f"{world_size} and at least {2 * world_size}, not {batch_size}"
            )
        self.image_count, self.rank, self.world_size = image_count, rank, world_size
        self.batch_size = min(batch_size, image_count)
        self.local_batch_size = self.batch_size // world_size
        # A last batch of under half the size is dropped, because its statistics and gradient would be noisy.
        full_batches, remainder = divmod(image_count, self.batch_size)
        self.steps_per_epoch = full_batches + (remainder >= max(2, self.batch_size / 2))

    def get_epoch_batches(self, indices: np.ndarray, *seed: int) -> list[np.ndarray]:
        """Returns this process's part of each batch of `indices`, in an order that depends on `seed` alone."""
        order = np.random.default_rng(derive_seed(*seed)).permutation(indices)[: self.image_count]
        size, world_size = self.batch_size, self.world_size
        batches = (order[step * size : (step + 1) * size] for step in range(self.steps_per_epoch))
        return [np.resize(x, max(2, len(x) // world_size) * world_size)[self.rank :: world_size] for x in batches]
