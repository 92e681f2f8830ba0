"""DARTS as the papers write it, without optimizations: the tests' reference and the benchmark's baseline.

It imports nothing from the package. Tensors have the names that DARTS-family checkpoints use.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

CANDIDATES = (
    "none",
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
)
Edges = list[tuple[str, int]]


class Wrapped(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.op = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x)


class Zero(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, :: self.stride, :: self.stride] * 0.0


class Reduce(nn.Module):
    def __init__(self, in_channels: int, channels: int, affine: bool) -> None:
        super().__init__()
        self.conv_1, self.conv_2 = (create_conv(in_channels, channels // 2, 1, 2) for _ in range(2))
        self.bn = nn.BatchNorm2d(channels, affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        shifted = x[:, :, 1:, 1:]
        if x.shape[2] % 2 or x.shape[3] % 2:
            shifted = functional.pad(x, (0, 1, 0, 1))[:, :, 1:, 1:]
        return self.bn(torch.cat([self.conv_1(x), self.conv_2(shifted)], 1))


def create_conv(
    in_channels: int, channels: int, size: int, stride: int = 1, dilation: int = 1, groups: int = 1
) -> nn.Conv2d:
    return nn.Conv2d(in_channels, channels, size, stride, size // 2 * dilation, dilation, groups, bias=False)


def create_operation(name: str, channels: int, stride: int, affine: bool) -> nn.Module:
    def create_unit(step: int, dilation: int) -> list[nn.Module]:
        depthwise = create_conv(channels, channels, int(name[-1]), step, dilation, groups=channels)
        return [nn.ReLU(), depthwise, create_conv(channels, channels, 1), nn.BatchNorm2d(channels, affine=affine)]

    if name == "none":
        return Zero(stride)
    if name == "skip_connect":
        return nn.Identity() if stride == 1 else Reduce(channels, channels, affine)
    if name == "max_pool_3x3":
        return nn.MaxPool2d(3, stride, 1)
    if name == "avg_pool_3x3":
        return nn.AvgPool2d(3, stride, 1, count_include_pad=False)
    if name == "conv_7x1_1x7":
        across = nn.Conv2d(channels, channels, (1, 7), (1, stride), (0, 3), bias=False)
        down = nn.Conv2d(channels, channels, (7, 1), (stride, 1), (3, 0), bias=False)
        return nn.Sequential(nn.ReLU(), across, down, nn.BatchNorm2d(channels, affine=affine))
    return (
        Wrapped(*create_unit(stride, 2))
        if name.startswith("dil")
        else Wrapped(*create_unit(stride, 1), *create_unit(1, 1))
    )


class MixedEdge(nn.Module):
    def __init__(self, channels: int, stride: int, candidates: tuple[str, ...]) -> None:
        super().__init__()
        self._ops = nn.ModuleList()
        for name in candidates:
            layer = create_operation(name, channels, stride, affine=False)
            self._ops.append(nn.Sequential(layer, nn.BatchNorm2d(channels, affine=False)) if "pool" in name else layer)

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        return sum(weight * layer(x) for weight, layer in zip(weights, self._ops, strict=True))  # type: ignore[return-value]


class Cell(nn.Module):
    """With `edges`, a cell of a derived network; without, one of the supernet."""

    def __init__(
        self,
        inputs: tuple[int, int],
        channels: int,
        reduces: bool,
        reduction_prev: bool,
        edges: Edges | None,
        concat: list[int],
        candidates: tuple[str, ...],
    ) -> None:
        super().__init__()
        affine = edges is not None
        self.edges, self.concat = edges, concat
        s0, s1 = (
            Wrapped(nn.ReLU(), create_conv(width, channels, 1), nn.BatchNorm2d(channels, affine=affine))
            for width in inputs
        )
        self.preprocess0 = Reduce(inputs[0], channels, affine) if reduction_prev else s0
        self.preprocess1 = s1
        self._ops = nn.ModuleList()
        for name, source in edges or [("", source) for node in concat for source in range(node)]:
            stride = 2 if reduces and source < 2 else 1
            self._ops.append(
                create_operation(name, channels, stride, affine) if name else MixedEdge(channels, stride, candidates)
            )

    def forward(self, s0: Tensor, s1: Tensor, weights: Tensor | None) -> Tensor:
        states = [self.preprocess0(s0), self.preprocess1(s1)]
        if self.edges is None:
            assert weights is not None
            edges = iter(zip(self._ops, weights, strict=True))
            for _ in self.concat:
                states.append(sum(edge(state, weight) for state, (edge, weight) in zip(states, edges, strict=False)))
        else:
            for index in range(0, len(self.edges), 2):
                first, second = (self._ops[edge](states[self.edges[edge][1]]) for edge in (index, index + 1))
                states.append(first + second)
        return torch.cat([states[state] for state in self.concat], 1)


class ChannelAttention(nn.Module):
    """Squeeze-and-excitation without biases."""

    def __init__(self, channels: int, ratio: int) -> None:
        super().__init__()
        hidden_channels = max(1, channels // ratio)
        self.fc = nn.Sequential(
            nn.Linear(channels, hidden_channels, bias=False),
            nn.ReLU(),
            nn.Linear(hidden_channels, channels, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("nchw,nc->nchw", x, self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1)))


class Network(nn.Module):
    """`cells` lists (edges, concat) for the five kinds of cell. Without it, this is the supernet.

    With `squeeze_excite`, that layer follows each cell up to the second reduction cell, as in XNAS.
    """

    def __init__(
        self,
        depth: int,
        channels: int,
        num_classes: int = 10,
        in_chans: int = 3,
        cells: list[tuple[Edges, list[int]]] | None = None,
        imagenet: bool = False,
        candidates: tuple[str, ...] = CANDIDATES,
        node_count: int = 4,
        squeeze_excite: bool = False,
    ) -> None:
        super().__init__()
        self.num_classes, self.imagenet = num_classes, imagenet
        if imagenet:
            half = channels // 2
            self.stem0 = nn.Sequential(
                create_conv(in_chans, half, 3, 2),
                nn.BatchNorm2d(half),
                nn.ReLU(),
                create_conv(half, channels, 3, 2),
                nn.BatchNorm2d(channels),
            )
            self.stem1 = nn.Sequential(nn.ReLU(), create_conv(channels, channels, 3, 2), nn.BatchNorm2d(channels))
        else:
            self.stem = nn.Sequential(create_conv(in_chans, 3 * channels, 3), nn.BatchNorm2d(3 * channels))
        inputs = (channels, channels) if imagenet else (3 * channels, 3 * channels)
        self.cells = nn.ModuleList()
        self.cells_SE = nn.ModuleList()
        self.kinds: list[int] = []
        kind, reduction_prev = 0, imagenet
        for index in range(depth):
            reduces = index in (depth // 3, 2 * depth // 3)
            kind += reduces or (reduction_prev and index > 0)
            channels *= 2 if reduces else 1
            edges, concat = cells[kind] if cells else (None, list(range(2, node_count + 2)))
            self.cells.append(Cell(inputs, channels, reduces, reduction_prev, edges, concat, candidates))
            self.kinds.append(kind)
            if squeeze_excite and index <= 2 * depth // 3:
                self.cells_SE.append(ChannelAttention(len(concat) * channels, 4 if index < depth // 3 else 8))
            inputs, reduction_prev = (inputs[1], len(concat) * channels), reduces
        self.classifier = nn.Linear(inputs[1], num_classes)

    def forward(self, x: Tensor, alphas: Tensor | None = None, mixing: Tensor | None = None) -> Tensor:
        """The supernet takes either its alphas or its mixing weights."""
        if self.imagenet:
            s0 = self.stem0(x)
            s1 = self.stem1(s0)
        else:
            s0 = s1 = self.stem(x)
        for index, (cell, kind) in enumerate(zip(self.cells, self.kinds, strict=True)):
            s0, s1 = (
                s1,
                cell(
                    s0, s1, mixing[kind] if mixing is not None else None if alphas is None else alphas[kind].softmax(-1)
                ),
            )
            if index < len(self.cells_SE):
                s1 = self.cells_SE[index](s1)
        return self.classifier(s1.mean((2, 3)))


def derive(alphas: Tensor) -> Edges:
    """One cell from alphas of shape (14, 8): for each node its two strongest edges, the stronger first."""
    rows, edges = iter(alphas.softmax(-1).tolist()), []
    for node in range(2, 6):
        best = []
        for source in range(node):
            probability, name = max(zip(next(rows)[1:], CANDIDATES[1:], strict=True))
            best.append((-probability, source, name))
        edges += [(name, source) for _, source, name in sorted(best)[:2]]
    return edges
