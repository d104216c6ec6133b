"""Random FX graphs over square matrices, with every kind of node, and random plans that are valid for them."""

import operator

import torch
from hypothesis import strategies as st
from torch import fx

from wansprint.graph.run.plan import Lane

SIDE = 4


def nothing(x):
    return None


def after_nothing(x, none):
    assert none is None
    return x * 0.5


def nested(parts, *, named):
    (a, [b]), c = parts, named["c"][0]
    return {"sum": (a + b - c).sin(), "none": None}


class Root(torch.nn.Module):
    def __init__(self, side):
        super().__init__()
        self.layer = torch.nn.Linear(side, side)
        self.register_buffer("table", torch.randn(side, side))


# Each takes the graph and three earlier matrices.
KINDS = {
    "add": lambda g, a, b, c: g.call_function(operator.add, (a, b)),
    "product": lambda g, a, b, c: g.call_method("tanh", (g.call_function(torch.matmul, (a, b)),)),
    "keywords": lambda g, a, b, c: g.call_function(torch.sub, (a,), {"other": b, "alpha": 0.5}),
    "view": lambda g, a, b, c: g.call_method("t", (a,)),
    "module": lambda g, a, b, c: g.call_module("layer", (a,)),
    "attribute": lambda g, a, b, c: g.call_function(operator.mul, (a, g.get_attr("table"))),
    "none": lambda g, a, b, c: g.call_function(after_nothing, (a, g.call_function(nothing, (b,)))),
    "nested": lambda g, a, b, c: g.call_function(
        operator.getitem, (g.call_function(nested, ((a, [b]),), {"named": {"c": [c]}}), "sum")
    ),
    "tuple": lambda g, a, b, c: g.call_function(operator.getitem, (g.call_function(torch.sort, (a,)), 0)),
    "in place": lambda g, a, b, c: g.call_method("mul_", (a, 0.75)),
    "random": lambda g, a, b, c: g.call_function(torch.rand_like, (a,)),
}


def build(recipe, outputs, side=SIDE):
    """`recipe` has a kind and three numbers for each value. The numbers pick among the earlier values."""
    graph = fx.Graph()
    values = [graph.placeholder("x"), graph.placeholder("y")]
    for kind, *picks in recipe:
        values.append(KINDS[kind](graph, *(values[-1 - pick % len(values)] for pick in picks)))
    graph.output({"values": [values[-1 - pick % len(values)] for pick in (0, *outputs)], "none": None})
    torch.manual_seed(0)
    return fx.GraphModule(Root(side), graph).eval()


PICK = st.integers(0, 8)
RECIPES = st.lists(st.tuples(st.sampled_from(list(KINDS)), PICK, PICK, PICK), min_size=1, max_size=25)
GRAPHS = st.builds(build, RECIPES, st.lists(st.integers(0, 25), max_size=6))


def random_plan(parts, random, counts=(None,)):
    left, plan = dict(parts), []
    while left:
        lanes = [[] for _ in range(random.randint(1, 3))]
        for _ in range(random.randint(1, 8)):
            lane, placed = random.choice(lanes), {name for lane in lanes for name in lane}
            ready = [name for name in left if name not in placed and left[name] & left.keys() <= set(lane)]
            lane += random.sample(ready, min(1, len(ready)))
        plan.append(tuple(Lane(tuple(lane), random.choice(counts)) for lane in lanes if lane))
        left = {name: needs for name, needs in left.items() if not any(name in lane for lane in lanes)}
    return tuple(plan)
