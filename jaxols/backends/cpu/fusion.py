"""Decides which nodes of a graph are computed in one loop, and which must be stored between loops."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from jaxols.backends import graph
from jaxols.backends.graph import Level, Node


@dataclass(eq=False)
class Loop:
    """Nodes that are computed together at each index of a shape, or one composite node that has loops of its own."""

    depth: int  # how many loops follow it on the longest way to an output
    shape: tuple[int, ...] | None
    level: Level
    reduced_axes: tuple[int, ...] = ()
    nodes: list[Node] = field(default_factory=list)  # each before its inputs
    stored: list[Node] = field(default_factory=list)


def schedule(outputs: Sequence[Node], known: Container[Node]) -> list[Loop]:
    """Loops that compute the outputs, in order.

    Each node is computed as late as can be: in the loop of its first reader, if that reads it element by element.
    """
    readers: defaultdict[Node, list[tuple[Loop, bool]]] = defaultdict(list)
    loops: dict[tuple, Loop] = {}
    for node in reversed(graph.ancestors(outputs, lambda node: node in known or node.level == Level.FIXED)):
        if node.op in ("view", "result"):
            readers[node.inputs[0]] += [(loop, False) for loop, _ in readers[node]]
            continue
        uses = readers[node]
        depth = max((loop.depth for loop, _ in uses), default=-1)
        first_uses = {use for use in uses if use[0].depth == depth}
        loop, is_direct = next(iter(first_uses)) if len(first_uses) == 1 else (None, False)
        if loop is None or not is_direct or node.results or loop.level != node.level:
            shape = node.inputs[0].shape if node.op == "reduce" else None if node.results else node.shape
            key = depth + 1, shape, node.level, tuple(node.params["axes"]) if node.op == "reduce" else ()
            loop = loops.setdefault((*key, node if shape is None else None), Loop(*key))
        loop.nodes.append(node)
        if not node.results and (node in outputs or any(reader is not loop for reader, _ in uses)):
            loop.stored.append(node)
        for operand in node.inputs:
            readers[operand].append((loop, loop.shape is not None))
    return sorted(loops.values(), key=lambda loop: -loop.depth)
