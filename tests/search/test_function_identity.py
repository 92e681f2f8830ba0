"""Functions that compute different losses have different descriptions, and functions defined alike have equal ones."""

import argparse
import functools
import json
import logging
import random
import tempfile
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from timm_hdarts import InputError
from timm_hdarts.search.function_identity import describe_function


def compute_loss(loss, weight=1):
    return loss * weight


@dataclass(slots=True)
class WeightedLoss:
    weight: float

    def __call__(self, loss):
        return loss * self.weight

    def compute_loss(self, loss):
        return self(loss)


class ModuleLoss(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("weight", torch.tensor(weight, dtype=torch.bfloat16))

    def forward(self, loss):
        return loss * self.weight


def create_closure(value):
    return lambda loss: loss * value


def create_reader(value):
    return lambda loss: loss * value.get("weight")


def create_class_with_constant(value):
    class Loss:
        weight = value

        def __call__(self, loss):
            return loss * self.weight

    return Loss()


def create_recursive_function(weight):
    def compute(loss, depth=2):
        return compute(loss * weight, depth - 1) if depth else loss

    return compute


def define_at_prompt(source, **variables):
    exec(source, variables)
    return variables["function"]


FACTORIES = {
    "closure": create_closure,
    "nested closure": lambda weight: create_closure(create_closure(weight)),
    "recursive closure": create_recursive_function,
    "decorated closure": lambda weight: torch.enable_grad()(create_closure(weight)),
    "cached closure": lambda weight: create_closure(functools.cache(create_closure(weight))),
    "scripted": lambda weight: torch.jit.CompilationUnit(f"def function(loss): return loss * {weight}\n").function,
    "default": lambda weight: lambda loss, factor=weight: loss * factor,
    "keyword default": lambda weight: lambda loss, *, factor=weight: loss * factor,
    "partial": lambda weight: functools.partial(compute_loss, weight=weight),
    "positional partial": lambda weight: functools.partial(compute_loss, weight),
    "partial of a closure": lambda weight: functools.partial(create_closure(weight)),
    "object": WeightedLoss,
    "bound method": lambda weight: WeightedLoss(weight).compute_loss,
    "class constant": create_class_with_constant,
    "module": ModuleLoss,
    "library module": lambda weight: create_closure(nn.HuberLoss(delta=weight)),
    "library object": lambda weight: create_closure(torch.distributions.Normal(weight, 1).log_prob),
    "tensor": lambda weight: create_closure(torch.arange(5000).index_fill(0, torch.tensor(2500), weight)),
    "array": lambda weight: create_closure(np.full(3, weight)),
    "scalar": lambda weight: create_closure(np.float64(weight)),
    "dict method": lambda weight: create_reader({"weight": weight}),
    "operator": lambda weight: create_closure(torch.sum if weight == 1 else torch.mean),
    "global": lambda weight: define_at_prompt("def function(x): return sum(y * w for y in x)", w=weight),
    "no source": lambda weight: define_at_prompt(f"def function(loss): return loss * {weight}"),
    "lambdas of one line": lambda weight: [lambda x, y: x + y, lambda x, y: x - y][weight - 1],
}


@pytest.mark.parametrize("kind", FACTORIES)
def test_description_follows_the_weight(kind):
    first, same, other = (json.dumps(describe_function(FACTORIES[kind](weight))) for weight in (1, 1, 2))
    assert first == same != other


VALUES = st.recursive(
    st.none() | st.integers(0, 3) | st.text("ab", max_size=2),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.just("key"), children) | st.tuples(children),
    max_leaves=4,
)


@given(first=VALUES, second=VALUES)
def test_descriptions_are_equal_only_for_equal_values(first, second):
    assert (describe_function(create_closure(first)) == describe_function(create_closure(second))) == (first == second)


def test_unread_attributes_devices_and_resources_do_not_count(tmp_path):
    def describe_loss(seed, device):
        arguments = argparse.Namespace(weight=0.5, seed=seed)
        random.seed(seed)
        logger = logging.getLogger("user")
        with tempfile.NamedTemporaryFile("w", dir=tmp_path) as file:
            return describe_function(
                lambda loss: (arguments.weight * loss.to(device), print(file), logger.info(random.gauss()))
            )

    description = describe_loss(0, torch.device("cpu"))
    assert description == describe_loss(1, torch.device("meta"))
    assert description["values"]["arguments.weight"] == 0.5


def test_text_is_not_stored():
    assert "private" not in json.dumps(describe_function(create_closure("/home/private")))


def test_nesting_limit():
    with pytest.raises(InputError, match="more than 100 levels"):
        describe_function(create_closure(functools.reduce(lambda inner, _: [inner], range(101), [])))
