"""Folding and layout, on graphs made of nodes alone."""

import random
from itertools import combinations

import pytest

from compiler.frontend.reading import ModelNode, Reading, Signature
from compiler.report import CallTime
from webapp.diagram import layout
from webapp.diagram.drawing import draw, part_title
from webapp.diagram.folding import Structure
from webapp.diagram.measures import Measures, Shade


class Net:
    """Its names tell nothing of its blocks."""

    def __init__(self):
        self.nodes = []

    def add(self, operator, *inputs):
        name = f"t{len(self.nodes) * 7919 % 10007}"
        self.nodes.append(ModelNode(name, operator, operator, inputs, (name,)))
        return name

    def residual(self, x, *more):
        return self.add("Relu", self.add("Add", self.add("Conv", self.add("Norm", x, *more)), x))


def titles(structure, focus=None):
    boxes = structure.view(focus).boxes
    return [structure.nodes[box].label if isinstance(box, int) else part_title(box) for box in boxes]


def tangle(seed, count):
    rng, net, names = random.Random(seed), Net(), ["x"]
    for _ in range(count):
        reach = rng.choice([1, 3, 3, 30, 300])
        names.append(net.add(rng.choice("ABCDE"), *{rng.choice(names[-2:]), rng.choice(names[-reach:])}))
    return net.nodes


def test_repeated_blocks_fold_and_one_copy_opens():
    net = Net()
    mask, x = net.add("Cast", "mask"), net.add("Relu", net.add("Gather", "ids"))
    for _ in range(5):
        x = net.residual(x, mask)
    net.add("Softmax", x)
    structure = Structure.of(net.nodes)
    assert titles(structure) == ["Cast", "Gather", "Relu", "5 × block", "Softmax"]
    assert titles(structure, range(12, 13))[3:-1] == ["Blocks 1–2", "Norm", "Conv", "Add", "Relu", "Blocks 4–5"]


def test_equal_operators_that_are_wired_differently_stay_apart():
    net = Net()
    x = net.residual("x")
    normed = net.add("Norm", x)
    net.add("Relu", net.add("Add", net.add("Conv", normed), normed))
    assert len(titles(Structure.of(net.nodes))) == 8


def test_branches_that_the_file_interleaves_fold():
    net, ends = Net(), ["x"] * 3
    for operator in ("Slice", "MatMul", "Softmax"):
        ends = [net.add(operator, end) for end in ends]
    net.add("Concat", *ends)
    assert titles(Structure.of(net.nodes)) == ["3 × block", "Concat"]


def test_blocks_fold_inside_blocks():
    net, x = Net(), "x"
    for _ in range(4):
        x = net.add("Pool", net.residual(net.residual(net.residual(x))))
    structure = Structure.of(net.nodes)
    assert titles(structure, range(13)) == ["3 × block", "Pool", "Blocks 2–4"]


@pytest.mark.parametrize(("seed", "count"), [(0, 0), (1, 1), (2, 30), (3, 80), (4, 400), (5, 5000)])
def test_any_graph_is_drawn_whole_in_few_boxes_that_do_not_overlap(seed, count):
    structure = Structure.of(tangle(seed, count))
    reading = Reading("onnx", inputs=tuple(Signature(name, "float32", (1,)) for name in ("x", "unread")))
    for chosen in [None, *random.Random(seed).sample(range(count), min(count, 2))]:
        view = structure.view(None if chosen is None else range(chosen, chosen + 1))
        assert [at for box in view.boxes for at in ([box] if isinstance(box, int) else box.span)] == list(range(count))
        drawing = draw(structure, view, reading, lambda names: Shade(), {}, chosen)
        assert len(drawing.boxes) < 120
        assert chosen is None or drawing.reveal.node == structure.nodes[chosen].name
        for a, b in combinations(drawing.boxes, 2):
            assert abs(a.x - b.x) > layout.WIDTH or abs(a.y - b.y) > layout.HEIGHT


def test_a_kernel_s_time_counts_once():
    nodes = [ModelNode(name, "Op", "Op", (), (name,)) for name in "abc"]
    measures = Measures(nodes, [CallTime("k", ("hidden", "b", "a"), 3.0), CallTime("l", ("c",), 1.0)], ())
    assert [measures.shade("time", names).text for names in ("a", "b", "c", "abc")] == ["fused", "75%", "25%", "100%"]
