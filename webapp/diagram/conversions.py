"""Merges the nodes that only quantise or dequantise into those before them. A QDQ model has two for every other."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from compiler.frontend.reading import ModelNode


def merged(nodes: Sequence[ModelNode], results: Collection[str]) -> tuple[list[ModelNode], dict[str, str]]:
    """The other nodes, and by each merged node's name the name of its host. `results` are the model's outputs.

    A host gains the merged nodes' outputs. It takes the quantised type if nothing reads its result in another.
    """
    read_as_it_is = {
        *results,
        *(name for node in nodes if not (node.converts or node.constant) for name in node.inputs),
    }
    kept: dict[str, ModelNode] = {}
    hosts: dict[str, str] = {}
    writers: dict[str, str] = {}
    for node in nodes:
        if node.converts and (name := writers.get(node.inputs[0])):
            host, source = kept[name], node.inputs[0]
            narrows = source == host.outputs[0] and source not in read_as_it_is and node.quantises
            kept[name] = replace(host, outputs=host.outputs + node.outputs, dtype=node.dtype if narrows else host.dtype)
            hosts[node.name] = name
        else:
            kept[name := node.name] = node
        if not node.constant:
            writers |= dict.fromkeys(node.outputs, name)
    return list(kept.values()), hosts
