"""Prints the rows of `ir.intrinsics` for GPUs. Most become small functions of inline PTX."""

from collections.abc import Callable, Sequence
from functools import partial

from compiler.codegen.gpu import byte_casts
from compiler.codegen.gpu.spellings import FLOATS
from compiler.codegen.gpu.writer import Writer
from compiler.ir import intrinsics
from compiler.ir.dtype import DType
from compiler.ir.index import parts
from compiler.ir.loop import Intrinsic, Region
from compiler.ir.tensor_cores import INSTRUCTIONS, MatrixInstruction

TENSOR_MAP = "struct __align__(64) ty_tensor_map { unsigned long long opaque[16]; };"
_WORDS = {2: "unsigned short", 4: "unsigned int", 8: "uint2", 16: "uint4"}


def tensor_map_name(writer: Writer, number: int) -> str:
    return writer.names.of(("tensor map", number), f"map{number}")


def write_intrinsic(writer: Writer, call: Intrinsic) -> None:
    _PRINTERS[call.signature](writer, call)


def _pointers(writer: Writer, regions: Sequence[Region]) -> list[str]:
    return [writer.address(region.buffer, region.offset) for region in regions]


def _map_pointer(writer: Writer, call: Intrinsic) -> str:
    return f"&{tensor_map_name(writer, call.args[0].lo)}"


def _invoke(writer: Writer, name: str, parameters: str, asm: str, passed: Sequence[str]) -> None:
    """Call a helper function whose body is `asm`."""
    writer.line(f"{writer.dialect.define(name, 'void', parameters, asm)}({', '.join(passed)});")


def _asm(text: str, outputs: Sequence[str] = (), inputs: Sequence[str] = (), memory: bool = True) -> str:
    clobbers = ' : "memory"' if memory else ""
    return f'asm volatile("{text}"\n    : {", ".join(outputs)}\n    : {", ".join(inputs)}{clobbers});'


def _shared_address(writer: Writer, pointer: str) -> str:
    convert = "return (unsigned int)__cvta_generic_to_shared(pointer);"
    return f"{writer.dialect.define('shared_address', 'unsigned int', 'const void *pointer', convert)}({pointer})"


def _shared(writer: Writer, pointer: str) -> str:
    return f'"r"({_shared_address(writer, pointer)})'


def _each(constraint: str, array: str, count: int) -> list[str]:
    return [f'"{constraint}"({array}[{n}])' for n in range(count)]


def _vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{n}" for n in range(first, first + count)) + "}"


def _inline(ptx: str, writer: Writer, call: Intrinsic) -> None:
    """An instruction whose arguments are all constants."""
    writer.line(f'asm volatile("{ptx.format(*[arg.lo for arg in call.args])}" ::: "memory");')


def _on_mbarrier(ptx: str, writer: Writer, call: Intrinsic) -> None:
    passed = [*_pointers(writer, call.regions), *map(writer.value, call.args)]
    asm = _asm(ptx, inputs=[_shared(writer, "barrier"), *['"r"(value)'] * len(call.args)])
    _invoke(writer, call.name, "void *barrier" + ", int value" * len(call.args), asm, passed)


def _copy(writer: Writer, call: Intrinsic) -> None:
    (to, source), region = _pointers(writer, call.regions), call.regions[0]
    if writer.dialect.cuda:
        word = _WORDS[region.count * region.buffer.dtype.bytes]
        writer.line(f"*({word} *){to} = *(const {word} *){source};")
    else:
        writer.line(f"vstore{region.count}(vload{region.count}(0, {source}), 0, {to});")


def _fetch(writer: Writer, call: Intrinsic) -> None:
    to, source = call.regions
    # The compiler folds an index's constant into the instruction only for loads of its own.
    offset = parts(source.offset)[1]
    pointers = (
        writer.address(to.buffer, to.offset),
        f"{writer.address(source.buffer, source.offset - offset)} + {offset}",
    )
    size = to.count * to.buffer.dtype.bytes
    count, word, constraint = max(size // 4, 1), _WORDS[min(size, 4)], "+h" if size == 2 else "+r"
    shape = (f".v{count}" if count > 1 else "") + f".b{8 * size // count}"
    text = f"{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0; @p ld.global{shape} {_vector(0, count)}, [%{count}]; }}"
    function = writer.dialect.define(
        f"fetch{size}",
        "void",
        "void *to, const void *from, int inside, unsigned int fill",
        f"{word} *words = ({word} *)to;",
        "".join(f"words[{n}] = " for n in range(count)) + "fill;",
        _asm(text, _each(constraint, "words", count), ['"l"(from)', '"r"(inside)']),
    )
    writer.line(f"{function}({', '.join(pointers)}, {writer.value(source.when)}, {call.args[0].lo:#x});")


def _shuffle_xor(writer: Writer, call: Intrinsic) -> None:
    to, source = (pointer.removeprefix("&") for pointer in _pointers(writer, call.regions))
    writer.line(f"{to} = __shfl_xor_sync(0xffffffff, {source}, {writer.value(call.args[0])});")


def _round_to_bytes(writer: Writer, call: Intrinsic) -> None:
    to, source = _pointers(writer, call.regions)
    writer.line(
        f"*(unsigned int *){to} = {byte_casts.packing(writer.dialect, call.regions[0].buffer.dtype)}({source});"
    )


def _prefetch(writer: Writer, call: Intrinsic) -> None:
    asm = _asm("prefetch.global.L2 [%0];", inputs=['"l"(line)'], memory=False)
    _invoke(writer, call.name, "const void *line", asm, _pointers(writer, call.regions))


def _load_once(writer: Writer, call: Intrinsic) -> None:
    text = (
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        f" ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {_vector(0, 4)}, [%4], policy; }}"
    )
    asm = _asm(text, _each("=r", "((unsigned int *)to)", 4), ['"l"(from)'])
    _invoke(writer, call.name, "void *to, const void *from", asm, _pointers(writer, call.regions))


def _copy_async(writer: Writer, call: Intrinsic) -> None:
    pointers, (to, source) = _pointers(writer, call.regions), call.regions
    size = to.count * to.buffer.dtype.bytes
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [%0], [%1], {size}, %2;"
    asm = _asm(text, inputs=[_shared(writer, "to"), '"l"(from)', f'"r"(inside ? {size} : 0)'])
    function = writer.dialect.define(f"copy_async{size}", "void", "void *to, const void *from, bool inside", asm)
    writer.line(f"{function}({', '.join(pointers)}, {writer.value(source.when)});")


def _tensor_prefetch(writer: Writer, call: Intrinsic) -> None:
    asm = _asm("prefetch.tensormap [%0];", inputs=['"l"(map)'], memory=False)
    _invoke(writer, call.name, "const void *map", asm, [_map_pointer(writer, call)])


def _tensor_copy(writer: Writer, call: Intrinsic, loads: bool) -> None:
    rank = len(call.args) - 1
    pointers = _pointers(writer, call.regions if loads else call.regions[:1])
    passed = [*pointers, _map_pointer(writer, call), *map(writer.value, call.args[1:])]
    coordinates = "".join(f", int at{n}" for n in range(rank))
    inputs = [_shared(writer, "tile"), '"l"(map)', *[f'"r"(at{n})' for n in range(rank)]]
    place = f"[%1, {_vector(2, rank)}]"
    if loads:
        route = f"shared::cluster.global.mbarrier::complete_tx::bytes [%0], {place}, [%{2 + rank}]"
        inputs.append(_shared(writer, "barrier"))
    else:
        route = f"global.shared::cta.bulk_group {place}, [%0]"
    parameters = f"void *tile, {'void *barrier, ' * loads}const void *map{coordinates}"
    asm = _asm(f"cp.async.bulk.tensor.{rank}d.{route};", inputs=inputs)
    _invoke(writer, f"{call.name}{rank}", parameters, asm, passed)


def _tensor_load_pixels(writer: Writer, call: Intrinsic) -> None:
    count = len(call.args) - 1
    rank = count // 2 + 1
    passed = [*_pointers(writer, call.regions), _map_pointer(writer, call), *map(writer.value, call.args[1:])]
    numbers = "".join(f", {'int' if n < rank else 'unsigned short'} at{n}" for n in range(count))
    inputs = [_shared(writer, "tile"), _shared(writer, "barrier"), '"l"(map)']
    inputs += [f'"{"r" if n < rank else "h"}"(at{n})' for n in range(count)]
    text = (
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        f" [%0], [%2, {_vector(3, rank)}], [%1], {_vector(3 + rank, rank - 2)};"
    )
    parameters = f"void *tile, void *barrier, const void *map{numbers}"
    _invoke(writer, f"{call.name}{rank}", parameters, _asm(text, inputs=inputs), passed)


def _ldmatrix(modifier: str, writer: Writer, call: Intrinsic) -> None:
    pointers, count = _pointers(writer, call.regions), call.regions[0].count
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{modifier}.shared.b16 {_vector(0, count)}, [%{count}];"
    asm = _asm(text, _each("=r", "to", count), [_shared(writer, "row")])
    _invoke(writer, f"{call.name}{count}", "unsigned int *to, const void *row", asm, pointers)


def _round_tf32(writer: Writer, call: Intrinsic) -> None:
    asm = 'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(*bits) : "f"(__uint_as_float(*bits)));'
    _invoke(writer, call.name, "unsigned int *bits", asm, _pointers(writer, call.regions))


def _updated(accumulator: DType) -> str:
    """The constraint on a sum that an instruction reads and writes."""
    return "+" + (FLOATS[accumulator].constraint if accumulator in FLOATS else "r")


def _mma(matrix: MatrixInstruction, writer: Writer, call: Intrinsic) -> None:
    sums, a, b = matrix.sums(matrix.n), matrix.a_registers, matrix.b_registers
    operands = [_vector(0, sums), _vector(sums, a), _vector(sums + a, b), _vector(0, sums)]
    outputs, inputs = _each(_updated(matrix.accumulator), "sums", sums), _each("r", "a", a) + _each("r", "b", b)
    asm = _asm(f"{matrix.ptx} {', '.join(operands)};", outputs, inputs, memory=False)
    parameters = f"{writer.dialect.type(matrix.accumulator)} *sums, const unsigned int *a, const unsigned int *b"
    _invoke(writer, f"{call.name}_k{matrix.k}", parameters, asm, _pointers(writer, call.regions))


def _descriptor(writer: Writer, tile: Region, pitch: int, line: int) -> str:
    """In units of 16 bytes: the start, the pitch of 64-row runs, and the pitch of 8-line groups; then the swizzle.

    The offset is added last, so that the descriptors of one tile differ by constants.
    """
    fields = f"(({_shared_address(writer, 'ring')} & 0x3ffff) >> 4) + (pitch >> 4 << 16) + offset"
    # Joined by the assembler, lest each sum be made in 64 bits.
    mode = intrinsics.LINES.index(line)
    upper = (mode + 1) << 30 | 8 * line >> 4
    result = (
        f'unsigned long long both; asm("mov.b64 %0, {{%1, {upper:#x}}};" : "=l"(both) : "r"({fields})); return both;'
    )
    name = f"describe{line}" if mode else "describe"
    describe = writer.dialect.define(name, "unsigned long long", "const void *ring, int offset, int pitch", result)
    offset = writer.value(tile.offset // (16 // tile.buffer.dtype.bytes))
    return f"{describe}({writer.name(tile.buffer)}, {offset}, {pitch or 16})"


def _wgmma(matrix: MatrixInstruction, writer: Writer, call: Intrinsic) -> None:
    pitches = [pitch.lo for pitch in call.args[1:]]  # of the operands in shared memory
    held, tiles = call.regions[: -len(pitches)], call.regions[-len(pitches) :]
    descriptors = [_descriptor(writer, *pair, call.signature.line) for pair in zip(tiles, pitches)]
    passed = [*_pointers(writer, held), *descriptors]
    count = call.regions[0].count
    n = count * matrix.threads // matrix.m
    # PTX has signs only for float operands, and transposes only for those of 16 bits.
    signs = ", 1, 1" * matrix.operand.is_float
    transposes = [int(pitch > 0) for pitch in pitches] * (matrix.operand.bits == 16)
    if held[1:]:
        kind, left, inputs = (
            "const unsigned int *",
            _vector(count, matrix.a_registers),
            _each("r", "a", matrix.a_registers),
        )
    else:
        kind, left, inputs = "unsigned long long ", f"%{count}", ['"l"(a)']
    b = count + len(inputs)
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, %{b + 1}, 0; {matrix.ptx.format(n=n)} "
        f"{_vector(0, count)}, {left}, %{b}, p{signs}{''.join(f', {flag}' for flag in transposes)}; }}"
    )
    parameters = f"{writer.dialect.type(matrix.accumulator)} *sums, {kind}a, unsigned long long b, int add"
    asm = _asm(text, _each(_updated(matrix.accumulator), "sums", count), [*inputs, '"l"(b)', '"r"(add)'])
    name = "_".join([call.name, f"n{n}", *map(str, transposes)])
    _invoke(writer, name, parameters, asm, [*passed, writer.value(call.args[0])])


def _pin(writer: Writer, regions: Sequence[Region]) -> None:
    """Keeps the compiler from moving the making or the use of these registers across this point."""
    for held in regions:
        dtype = held.buffer.dtype
        loop = f'for (int n = 0; n < {held.count}; n++) asm volatile("" : "{_updated(dtype)}"(sums[n]) :: "memory");'
        parameter = f"{writer.dialect.type(dtype)} *sums"
        pin = writer.dialect.define(
            f"pin{'' if dtype.is_float else '_words'}{held.count}", "void", parameter, "#pragma unroll", loop
        )
        writer.line(f"{pin}({writer.address(held.buffer, held.offset)});")


def _wgmma_fence(writer: Writer, call: Intrinsic) -> None:
    _pin(writer, call.regions)
    _inline("wgmma.fence.sync.aligned;", writer, call)


def _wgmma_wait(writer: Writer, call: Intrinsic) -> None:
    _inline("wgmma.wait_group.sync.aligned {};", writer, call)
    _pin(writer, call.regions)


_PRINTERS: dict[intrinsics.Signature, Callable[[Writer, Intrinsic], None]] = {
    intrinsics.COPY: _copy,
    intrinsics.FETCH: _fetch,
    intrinsics.PREFETCH: _prefetch,
    intrinsics.SHUFFLE_XOR: _shuffle_xor,
    intrinsics.ROUND_TO_BYTES: _round_to_bytes,
    intrinsics.WARP_BARRIER: partial(_inline, "bar.warp.sync 0xffffffff;"),
    intrinsics.AWAIT_INPUTS: partial(_inline, "griddepcontrol.wait; griddepcontrol.launch_dependents;"),
    intrinsics.START_NEXT: partial(_inline, "griddepcontrol.launch_dependents;"),
    intrinsics.LOAD_ONCE: _load_once,
    intrinsics.COPY_ASYNC: _copy_async,
    intrinsics.COPY_COMMIT: partial(_inline, "cp.async.commit_group;"),
    intrinsics.COPY_WAIT: partial(_inline, "cp.async.wait_group {};"),
    intrinsics.COPY_ARRIVE: partial(_on_mbarrier, "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"),
    intrinsics.MBARRIER_INIT: partial(_on_mbarrier, "mbarrier.init.shared::cta.b64 [%0], %1;"),
    intrinsics.MBARRIER_ARRIVE: partial(_on_mbarrier, "mbarrier.arrive.shared::cta.b64 _, [%0];"),
    intrinsics.MBARRIER_EXPECT: partial(_on_mbarrier, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"),
    intrinsics.MBARRIER_WAIT: partial(
        _on_mbarrier, "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
    ),
    intrinsics.TENSOR_PREFETCH: _tensor_prefetch,
    intrinsics.TENSOR_LOAD: partial(_tensor_copy, loads=True),
    intrinsics.TENSOR_LOAD_PIXELS: _tensor_load_pixels,
    intrinsics.TENSOR_STORE: partial(_tensor_copy, loads=False),
    intrinsics.TENSOR_STORE_COMMIT: partial(_inline, "cp.async.bulk.commit_group;"),
    intrinsics.TENSOR_STORE_WAIT: partial(_inline, "cp.async.bulk.wait_group.read {};"),
    intrinsics.ASYNC_FENCE: partial(_inline, "fence.proxy.async.shared::cta;"),
    intrinsics.LDMATRIX: partial(_ldmatrix, ""),
    intrinsics.LDMATRIX_TRANS: partial(_ldmatrix, ".trans"),
    intrinsics.ROUND_TF32: _round_tf32,
    intrinsics.WGMMA_FENCE: _wgmma_fence,
    intrinsics.WGMMA_COMMIT: partial(_inline, "wgmma.commit_group.sync.aligned;"),
    intrinsics.WGMMA_WAIT: _wgmma_wait,
    intrinsics.RELEASE_REGISTERS: partial(_inline, "setmaxnreg.dec.sync.aligned.u32 {};"),
    intrinsics.CLAIM_REGISTERS: partial(_inline, "setmaxnreg.inc.sync.aligned.u32 {};"),
    **{
        intrinsics.multiply(row, from_registers, line): partial(_mma if row.kind == "mma" else _wgmma, row)
        for row in INSTRUCTIONS
        for from_registers in (False, True)
        for line in intrinsics.LINES
    },
}
