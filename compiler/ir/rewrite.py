"""Walking and rebuilding expressions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from compiler.ir import arith, index
from compiler.ir.buffer import Buffer
from compiler.ir.expr import Expr, Linear, Load, Op, Read, Reduce, Reducer, Var

SHALLOW = 64  # the depth to which recursion may follow an expression


def nodes(*roots: Expr) -> list[Expr]:
    """Every distinct node, operands before their users."""
    done: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded or not node.args:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend([(arg, False) for arg in reversed(node.args)])
    return list(done)


def loads(*roots: Expr) -> list[Load]:
    """Of data. Run-time sizes are left out, since they are no operands: they are always there and never vary."""
    return [node for node in nodes(*roots) if isinstance(node, Load) and not node.buffer.sizes]


def largest_load(value: Expr) -> Load:
    """The one from the largest buffer, of a value that has loads."""
    return max(loads(value), key=lambda load: load.buffer.size)


def buffers_in(*roots: Expr) -> list[Buffer]:
    """All that is loaded from, run-time sizes included."""
    return list(dict.fromkeys(node.buffer for node in nodes(*roots) if isinstance(node, Load)))


def sizes_in(*roots: Expr) -> list[Op]:
    return [node for node in nodes(*roots) if isinstance(node, Op) and node.op == "size"]


def is_constant(*roots: Expr) -> bool:
    """Whether all that they load is known at build time."""
    return all(buffer.constant for buffer in buffers_in(*roots))


def ordered(variables: Iterable[Var]) -> list[Var]:
    """Variables in an order that is the same in every process."""
    return sorted(variables, key=lambda var: (var.name, var.extent, var.uid))


def rebuild(node: Expr, args: Sequence[Expr]) -> Expr:
    """`node` with other operands, simplified."""
    if all(new is old for new, old in zip(args, node.args)):
        return node
    match node:
        case Linear(terms, offset):
            return index.linear([(arg, term[1]) for arg, term in zip(args, terms)], offset)
        case Op("select"):
            return arith.select(*args)
        case Op("cast"):
            return arith.cast(args[0], node.dtype)
        case Op("size"):
            return arith.size(args[0], node.lo, node.hi)
        case Op("bitcast"):
            return arith.bitcast(args[0], node.dtype)
        case Op(op):
            return arith.apply(op, *args)
        case Load(buffer):
            return Load(buffer, args[0])
        case Read(tensor):
            return Read(tensor, tuple(args), node.origin)
        case Reduce(reducer, _, axes, which):
            return Reduce(reducer, tuple(args), axes, which)
    raise TypeError(f"{type(node).__name__} has no operands")


def transform(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Rebuild from the leaves up, passing each rebuilt node through `change`."""
    new: dict[Expr, Expr] = {}
    for node in nodes(root):
        new[node] = change(rebuild(node, [new[arg] for arg in node.args]))
    return new[root]


def replace(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Swap whole subexpressions, such as a load for a value already in a register."""
    new = dict(replacements)
    for node in nodes(root):
        if node not in new:
            new[node] = rebuild(node, [new[arg] for arg in node.args])
    return new[root]


def on_buffers(root: Expr, buffers: Mapping[Buffer, Buffer]) -> Expr:
    """Load from other buffers. Those that are not in the mapping stay."""
    return transform(root, lambda n: buffers[n.buffer][n.index] if isinstance(n, Load) and n.buffer in buffers else n)


def substitute(root: Expr, values: Mapping[Var, Expr]) -> Expr:
    """Put in values for variables, all at once."""
    new: dict[Expr, Expr] = dict(values.items())

    def visit(node: Expr) -> Expr:
        if (known := new.get(node)) is None:
            if node.vars.isdisjoint(values):
                return node
            known = new[node] = rebuild(node, [visit(arg) for arg in node.args])
        return known

    if root.depth > SHALLOW:
        for node in nodes(root):
            visit(node)
    return visit(root)


def combine(reducer: Reducer, left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
    """One step of a reduction."""
    values = dict(zip(reducer.left + reducer.right, [*left, *right]))
    return tuple(substitute(result, values) for result in reducer.combine)


def guarded(root: Expr, facts: tuple[Expr, ...] = ()) -> Iterator[tuple[Load | Read, tuple[Expr, ...]]]:
    """Each access, with the conditions of the selects that enclose it after `facts`."""
    touching = set()
    for node in nodes(root):
        if isinstance(node, Load | Read) or any(arg in touching for arg in node.args):
            touching.add(node)
    seen: dict[Expr, list[frozenset[Expr]]] = {}
    stack = [(root, facts)]
    while stack:
        node, known = stack.pop()
        # What was visited knowing less needs no second look; this keeps shared nodes from multiplying.
        if node not in touching or any(earlier.issubset(known) for earlier in seen.setdefault(node, [])):
            continue
        seen[node].append(frozenset(known))
        if isinstance(node, Load | Read):
            yield node, known
        match node:
            case Op("select", (condition, a, b)):
                stack += [(b, (*known, ~condition)), (a, (*known, condition)), (condition, known)]
            case _:
                stack += [(arg, known) for arg in reversed(node.args)]
