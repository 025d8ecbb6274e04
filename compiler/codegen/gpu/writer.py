"""Lines of C, and expressions written into them with each common subexpression computed once."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from compiler.codegen.gpu import byte_casts, operations
from compiler.codegen.gpu.dialect import Dialect, Names
from compiler.codegen.gpu.operations import LOOSE, Text, machine_type
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.dtype import BOOL, INDEX
from compiler.ir.expr import Const, Expr, Linear, Load, Op, Var
from compiler.ir.rewrite import nodes

_LONGEST = 90  # characters; longer text gets a name, which also keeps nesting within the compilers' limits


def is_paired(buffer: Buffer) -> bool:
    """Whether two elements share a byte."""
    return buffer.dtype.is_nibble and buffer.scope is Scope.GLOBAL


class Writer:
    """Writes one launch. `ir_line` is recorded with every line."""

    def __init__(self, dialect: Dialect, changes: Callable[[Buffer], bool]) -> None:
        self.dialect = dialect
        self.names = Names()
        self.lines: list[tuple[str, int | None]] = []
        self.ir_line: int | None = None
        self._changes = changes
        self._depth = 0
        self.named: ChainMap[Expr, Text] = ChainMap()  # values that hold until the end of a block
        self.order: dict[Var, int] = {}  # the line that declares each variable

    def line(self, text: str) -> None:
        self.lines.append(("  " * self._depth + text, self.ir_line))

    @contextmanager
    def scope(self) -> Iterator[None]:
        ir_line, self.named = self.ir_line, self.named.new_child()
        self._depth += 1
        yield
        self._depth -= 1
        self.ir_line, self.named = ir_line, self.named.parents

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        with self.scope():
            yield
        self.line("}")

    def declare(self, var: Var) -> str:
        """The type and name of a variable that comes into scope."""
        self.order[var] = len(self.lines)
        return f"{self.type(var)} {self.name(var)}"

    def name(self, subject: Var | Buffer) -> str:
        return self.names.of(subject, subject.name)

    def address(self, buffer: Buffer, offset: Expr) -> str:
        """Of a byte: where two elements share one, the offset must be even."""
        return f"&{self.name(buffer)}[{self.value(offset // 2 if is_paired(buffer) else offset)}]"

    def hold(self, value: Expr) -> None:
        """Computes it now, once for the rest of the block."""
        if value not in self.named and not (text := self.value(value)).isidentifier():
            self.named[value] = Text(self.names.fresh("at"))
            self.line(f"const {self.type(value)} {self.named[value].code} = {text};")

    def value(self, root: Expr, binding: int = LOOSE) -> str:
        """Text for `root`, after any lines that it needs. It is in brackets unless it binds as tightly as `binding`."""
        order = nodes(root)
        uses = Counter(arg for node in order for arg in node.args)
        changing: set[Expr] = set()
        certain: dict[Expr, frozenset[Expr]] = {}
        for node in order:
            if (isinstance(node, Load) and self._changes(node.buffer)) or not changing.isdisjoint(node.args):
                changing.add(node)
            match node:
                case Op("select", (condition, a, b)):
                    below = certain[condition] | (certain[a] & certain[b])
                case _:
                    below = frozenset().union(*[certain[arg] for arg in node.args])
            loading = (isinstance(node, Load) and not node.buffer.sizes) or any(certain[arg] for arg in node.args)
            certain[node] = below | {node} if loading else below
        return _Evaluation(self, uses, changing, certain).text(root, {}).within(binding)

    def type(self, node: Expr) -> str:
        return "bool" if node.dtype is BOOL else self.dialect.type(machine_type(node))


class _Evaluation:
    """One expression. `certain` holds, for each node, those with a load in them that evaluating it always evaluates.

    Any other such node lies in one arm of a select, and is computed only there.
    """

    def __init__(
        self, writer: Writer, uses: Mapping[Expr, int], changing: set[Expr], certain: Mapping[Expr, frozenset[Expr]]
    ) -> None:
        self.writer, self.uses, self.changing, self.certain = writer, uses, changing, certain

    def text(self, root: Expr, outer: Mapping[Expr, Text]) -> Text:
        known = dict(outer)
        for node in nodes(root):
            if node in known or (self.certain[node] and node not in self.certain[root]):
                continue
            known[node] = self.writer.named.get(node) or self._keep(node, self._spell(node, known))
        return known[root]

    def _keep(self, node: Expr, text: Text) -> Text:
        divides = node.dtype is INDEX and isinstance(node, Op) and node.op in ("floordiv", "floormod", "size")
        if not node.args or text.code.isidentifier():
            return text
        if not (divides or self.uses[node] > 1 or len(text.code) > _LONGEST):
            return text
        name = Text(self.writer.names.fresh("at" if node.dtype is INDEX else "x"))
        self.writer.line(f"const {self.writer.type(node)} {name.code} = {text.code};")
        if node not in self.changing:
            self.writer.named[node] = name
        return name

    def _spell(self, node: Expr, known: Mapping[Expr, Text]) -> Text:
        writer = self.writer
        match node:
            case Const():
                return Text(writer.dialect.constant(node))
            case Var():
                return Text(writer.name(node))
            case Load(buffer, index) if is_paired(buffer):
                at = known[index].within()
                return Text(writer.dialect.nibble(f"{writer.name(buffer)}[{at} >> 1] >> ({at} & 1) * 4", buffer.dtype))
            case Load(buffer, index):
                element = f"{writer.name(buffer)}[{known[index].code}]"
                return Text(f"{element} != 0", LOOSE) if buffer.dtype is BOOL else Text(element)
            case Linear(terms):
                # Outer loops' terms come first, so that their sum is hoisted.
                ranked = sorted(terms, key=lambda term: max((writer.order[var] for var in term[0].vars), default=0))
                return operations.linear(writer.dialect, node, [(atom, weight, known[atom]) for atom, weight in ranked])
            case Op("select", (condition, a, b)) if a not in known or b not in known:
                return self._branch(node, known[condition], known)
            case Op("cast") if text := byte_casts.spell(writer.dialect, writer.names, node, known):
                return text
            case Op(_, args):
                return operations.operation(writer.dialect, node, [known[arg] for arg in args])
        raise TypeError(f"{type(node).__name__} cannot appear in the loop IR")

    def _branch(self, node: Expr, condition: Text, known: Mapping[Expr, Text]) -> Text:
        writer, lines, arms = self.writer, self.writer.lines, []
        for arm in node.args[1:]:
            writer.lines = []
            with writer.scope():
                arms.append((self.text(arm, known), writer.lines))
        writer.lines = lines
        if not any(needed for _, needed in arms):
            return operations.choice(condition, arms[0][0], arms[1][0])
        name = writer.names.fresh("picked")
        writer.line(f"{writer.type(node)} {name};")
        for opening, (text, needed) in zip((f"if ({condition.code}) {{", "} else {"), arms):
            writer.line(opening)
            lines.extend(needed)
            writer.line(f"  {name} = {text.code};")
        writer.line("}")
        return Text(name)
