"""The accuracy of the supernet, and of the derived network with the supernet's weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from timm_hdarts._compat import foreach_copy_, foreach_div_, foreach_zero_
from timm_hdarts.search.space import Choice, SearchSpace
from timm_hdarts.search.supernet import Supernet


def create_one_hot_weights(space: SearchSpace, choices: Sequence[Choice], device: torch.device) -> Tensor:
    """Returns the mixing weights under which the supernet is the derived network."""
    mixing = torch.zeros(space.shape)
    mixing[tuple(torch.tensor(choices).T)] = 1
    return mixing.to(device)


@contextmanager
def recalibrate_batch_norm(
    supernet: Supernet, batches: Sequence[Tensor], mixing: Tensor, nonzero: frozenset[Choice] | None
) -> Iterator[None]:
    """Puts the supernet in eval mode, with the BN statistics that it has under these mixing weights."""
    saved = [buffer.clone() for buffer in supernet.buffers()]
    layers = [layer for layer in supernet.modules() if isinstance(layer, nn.BatchNorm2d)]
    statistics = [buffer for layer in layers for buffer in layer.buffers() if buffer.is_floating_point()]
    try:
        with torch.no_grad():
            foreach_zero_(statistics)
            for images in batches:
                supernet.train()(images, mixing, nonzero)
            # A running average that starts from zero falls short by a known factor.
            foreach_div_(statistics, 1 - (1 - (layers[0].momentum or 0)) ** len(batches))
        supernet.eval()
        yield
    finally:
        foreach_copy_(list(supernet.buffers()), saved)
