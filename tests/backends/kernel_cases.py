"""One small module for each operation of the fused backend, and its comparison with PyTorch in float64."""

import copy
from functools import partial

import torch
from timm.layers import DropPath
from torch import nn

from tests.reference.comparison import find_mismatches
from tests.reference.ties import separate_ties
from timm_hdarts import use_backend
from timm_hdarts.backends.compiler.tracer import SumTerm
from timm_hdarts.backends.dispatch import try_fused
from timm_hdarts.genotype.schema import OPERATIONS
from timm_hdarts.layers.operations import create_conv_bn, create_operation
from timm_hdarts.layers.squeeze_excite import SqueezeExcite

CHANNELS = 6
MIXING_COUNT = 5


class Case(nn.Module):
    """A layer after a convolution and a BatchNorm, because each kernel also applies the BatchNorm of its input."""

    def __init__(self, layer):
        super().__init__()
        self.source, self.layer = create_conv_bn(3, CHANNELS, 1, relu=False), layer

    def forward(self, images, mixing):
        return self.layer(self.source(images))

    def lower_outputs(self, tracer, images, _):
        return [tracer.trace_module(self.layer, tracer.trace_module(self.source, images))]

    def run_fused(self, images, mixing):
        return try_fused(self, [self], type(self).lower_outputs, images, None, mixing)[0]


class SumCase(Case):
    """A mixed edge and a sum with drop path, concatenated. The edges share their input."""

    def __init__(self, stride):
        super().__init__(create_conv_bn(2 * CHANNELS, 18, 1))
        names = ("max_pool_3x3", "avg_pool_3x3", "skip_connect", "dil_conv_3x3", "dil_conv_3x3")
        self.edges = nn.ModuleList(create_operation(name, CHANNELS, stride) for name in names)
        self.pools = nn.ModuleList(
            nn.Sequential(create_operation(name, CHANNELS, stride), nn.BatchNorm2d(CHANNELS, affine=False))
            for name in names[:2]
        )
        self.drop_path = DropPath(0.4)

    def forward(self, images, mixing):
        x = self.source(images)
        mixed = sum(weight * edge(x) for weight, edge in zip(mixing, self.edges, strict=True))
        pooled = sum(pool(x) * self.drop_path(torch.ones(len(x), 1))[..., None, None] for pool in self.pools)
        return self.layer(torch.cat([mixed, pooled], 1))

    def lower_outputs(self, tracer, images, _):
        x = tracer.trace_module(self.source, images)
        mixed = tracer.add_sum([SumTerm(tracer.trace_module(edge, x), index) for index, edge in enumerate(self.edges)])
        pooled = tracer.add_sum(
            [SumTerm(tracer.trace_module(pool, x), tracer.trace_drop_path(self.drop_path)) for pool in self.pools]
        )
        return [tracer.trace_module(self.layer, tracer.add_concat([mixed, pooled]))]


def create_squeeze_excite(channels, hidden_channels):
    """Returns a layer whose gates are far from 0.5, where the default initialization leaves them."""
    layer = SqueezeExcite(channels, hidden_channels)
    for weight in layer.parameters():
        nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    return layer


class GatedCellCase(Case):
    """Squeeze-and-excitation on two concatenated nodes, of which the second also reads the first."""

    def __init__(self, node_channels, hidden_channels):
        super().__init__(create_squeeze_excite(2 * node_channels, hidden_channels))
        self.edges = nn.ModuleList(create_conv_bn(width, node_channels, 1) for width in (CHANNELS, node_channels))

    def forward(self, images, mixing):
        first = self.edges[0](self.source(images))
        return self.layer(torch.cat([first, self.edges[1](first)], 1))

    def lower_outputs(self, tracer, images, _):
        nodes = [tracer.trace_module(self.source, images)]
        for edge in self.edges:
            nodes.append(tracer.add_sum([SumTerm(tracer.trace_module(edge, nodes[-1]), None)]))
        return [tracer.trace_module(self.layer, tracer.add_concat(nodes[1:]))]


class GatedTermCase(Case):
    """Squeeze-and-excitation on a normalized input, as a weighted term of a sum with that input."""

    def __init__(self):
        super().__init__(create_squeeze_excite(CHANNELS, 5))

    def forward(self, images, mixing):
        x = self.source(images)
        return mixing[0] * self.layer(x) + x

    def lower_outputs(self, tracer, images, _):
        x = tracer.trace_module(self.source, images)
        return [tracer.add_sum([SumTerm(tracer.trace_module(self.layer, x), 0), SumTerm(x, None)])]


def create_case(create_layer, *arguments):
    return Case(create_layer(*arguments))


CASES = {
    # These widths select the tiles of one, two and three channel blocks, with 8 lanes and with 16.
    **{f"pointwise_{width}": partial(create_case, create_conv_bn, CHANNELS, width, 1) for width in (4, 20, 40)},
    **{f"conv_3x3_stride_{stride}": partial(create_case, create_conv_bn, CHANNELS, 10, 3, stride) for stride in (1, 2)},
    "conv_with_bias": partial(create_case, nn.Conv2d, CHANNELS, 10, 1),
    **{
        f"{name}_stride_{stride}": partial(create_case, create_operation, name, CHANNELS, stride)
        for name in OPERATIONS
        for stride in (1, 2)
    },
    **{f"weighted_sum_stride_{stride}": partial(SumCase, stride) for stride in (1, 2)},
    "squeeze_excite_term": GatedTermCase,
    "squeeze_excite_cell": partial(GatedCellCase, 46, 23),
}


def randomize_batch_norms(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (*layer.parameters(), layer.running_var, layer.running_mean):
                nn.init.uniform_(tensor, 0.5, 1.5)
            if layer.affine:
                layer.weight.data[::2] *= -1
    return model


def check_case(name, training, create_graph=False, image_size=(9, 6)):
    """Compares the output, the running statistics, and the gradients of the parameters and of both inputs."""
    torch.manual_seed(0)
    model = randomize_batch_norms(CASES[name]().double().train(training))
    inputs = {"images": torch.randn(3, 3, *image_size).double(), "mixing": torch.rand(MIXING_COUNT).double()}

    def run_seeded(function, *arguments):
        torch.manual_seed(1)  # for drop path
        return function(*arguments)

    def compute_results(method_name, dtype):
        model_copy = copy.deepcopy(model).to(dtype)
        leaves = {name: x.to(dtype, copy=True).requires_grad_() for name, x in inputs.items()}
        with use_backend("fused", strict=not create_graph):
            output = run_seeded(getattr(model_copy, method_name), *leaves.values())
        differentiated = dict(model_copy.named_parameters()) | leaves
        grad_output = torch.randn(output.shape).to(dtype)
        grads = torch.autograd.grad(
            output, list(differentiated.values()), grad_output, create_graph=create_graph, materialize_grads=True
        )
        return dict(zip(differentiated, grads, strict=True)), dict(model_copy.named_buffers()), {"output": output}

    separate_ties(lambda: run_seeded(model, *inputs.values()), list(model.parameters()))
    results = zip(compute_results("run_fused", torch.float32), compute_results("forward", torch.float64), strict=True)
    for actual, expected in results:
        assert not (mismatches := find_mismatches(actual, expected)), (name, training, mismatches)
