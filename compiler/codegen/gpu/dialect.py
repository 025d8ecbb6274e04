"""What differs between CUDA C and OpenCL C: types, qualifiers and the few helper functions that code calls."""

import math
import re
from dataclasses import dataclass, field

from compiler.codegen.gpu.spellings import FLOATS, NARROW_FLOATS, TYPES
from compiler.ir.dtype import BOOL, INDEX, INT32, INT64, DType
from compiler.ir.expr import Const
from compiler.ir.loop import BLOCK, GRID, Loop

_FLOAT_FUNCTIONS = {"round": "rint", "abs": "fabs", "rem": "fmod", "loose_min": "fmin", "loose_max": "fmax"}
# Each is given nonzero `b`. Dividing the lowest integer by -1 traps on a CPU, which may be the OpenCL device.
_SIGNED_DIVISIONS = {
    "div": "b == -1 ? ({type})(0 - ({unsigned})a) : a / b",
    "rem": "b == -1 ? 0 : a % b",
    "floordiv": "b == -1 ? ({type})(0 - ({unsigned})a) : a / b - (a % b != 0 && (a < 0) != (b < 0))",
    "floormod": "b == -1 ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0)",
}


@dataclass
class Dialect:
    """Spells things for one source file, and collects the definitions that its text needs."""

    cuda: bool
    sm: int = 0  # the CUDA compute capability
    definitions: dict[str, str] = field(default_factory=dict)

    def define(self, name: str, result: str, parameters: str, *statements: str) -> str:
        """Add a helper function, once, and return its name. No variable's name starts with `ty_`."""
        qualifier = "static __device__ __forceinline__" if self.cuda else "static inline"
        body = "".join(f"  {statement}\n" for statement in statements)
        self.definitions.setdefault(name, f"{qualifier} {result} ty_{name}({parameters}) {{\n{body}}}")
        return f"ty_{name}"

    def type(self, dtype: DType) -> str:
        if self.cuda:
            return TYPES[dtype].cuda
        if dtype in FLOATS and (extension := FLOATS[dtype].opencl_extension):
            self.definitions.setdefault(extension, f"#pragma OPENCL EXTENSION {extension} : enable")
        return TYPES[dtype].opencl

    def unsigned(self, dtype: DType) -> str:
        """The type in which arithmetic on `dtype` wraps without being undefined."""
        return self.type(DType.UINT64 if dtype.bytes == 8 else DType.UINT32)

    def integer(self, value: int, dtype: DType) -> str:
        suffix = ("" if dtype.is_signed or dtype.bytes < 4 else "u") + "l" * (dtype.bytes // 8 * (1 + self.cuda))
        if value == dtype.limits[0] and value < -(2**15):
            return f"({value + 1}{suffix} - 1)"
        return f"({value}{suffix})" if value < 0 else f"{value}{suffix}"

    def constant(self, node: Const) -> str:
        dtype, value = node.dtype, node.value
        if dtype is BOOL:
            return "true" if value else "false"
        if dtype is INDEX:
            return self.integer(value, INT32 if abs(value) < 2**31 else INT64)
        if dtype.is_integer:
            return self.integer(value, dtype)
        if dtype.is_narrow_float:
            return f"0x{dtype.bit_pattern(value):0{dtype.bits // 4}x}"
        if not math.isfinite(value):
            return self.bitcast(f"{dtype.bit_pattern(value):#x}", FLOATS[dtype].bits, dtype)
        self.type(dtype)
        text = f"{dtype.numpy.type(value)!s}{FLOATS[dtype].suffix}"
        return f"({text})" if text.startswith("-") else text

    def bitcast(self, text: str, source: DType, dtype: DType) -> str:
        before, after = self.type(source), self.type(dtype)
        if dtype.is_nibble:
            return self.nibble(text, dtype)
        if source not in FLOATS and dtype not in FLOATS:
            return f"(({after}){text})"
        if not self.cuda:
            return f"as_{after}(({before}){text})"
        bits = FLOATS[dtype if dtype in FLOATS else source].cuda_bits
        return f"__{bits}_as_{after}({text})" if dtype.is_float else f"(({after})__{before}_as_{bits}({text}))"

    def widen(self, text: str, source: DType) -> str:
        """From a narrow float to its working type."""
        narrow, wide, result = NARROW_FLOATS[source], FLOATS[source.working], self.type(source.working)
        convert = f'asm("cvt.{wide.ptx}.{narrow.ptx} %0, %1;" : "={wide.constraint}"(value) : "h"(bits));'
        is_native = self.cuda and self.sm >= narrow.widens
        statements = [f"{result} value; {convert}", "return value;"] if is_native else [self._on_bits(narrow.widen)]
        name = self.define(f"from_{narrow.name}", result, f"{self.type(source)} bits", *statements)
        return f"{name}({text})"

    def narrow(self, text: str, source: DType, dtype: DType) -> str:
        """From float32 or float64 to a narrow float, rounding once."""
        narrow, wide, result = NARROW_FLOATS[dtype], FLOATS[source], self.type(dtype)
        convert = f'asm("cvt.rn.{narrow.ptx}.{wide.ptx} %0, %1;" : "=h"(bits) : "{wide.constraint}"(value));'
        is_native = self.cuda and self.sm >= narrow.narrows
        statements = [f"{result} bits;", convert if is_native else self._on_bits(narrow.narrow), "return bits;"]
        name = self.define(f"{wide.ptx}_to_{narrow.name}", result, f"{self.type(source)} value", *statements)
        return f"{name}({text})"

    def _on_bits(self, template: str) -> str:
        names = ("__uint_as_float", "__float_as_uint") if self.cuda else ("as_float", "as_uint")
        return template.format(from_bits=names[0], to_bits=names[1])

    def nibble(self, text: str, dtype: DType) -> str:
        """The low four bits of an integer. Outside global buffers such a value has a byte to itself."""
        result = "((bits & 15) ^ 8) - 8" if dtype.is_signed else "bits & 15"
        return f"{self.define(f'to_{dtype}', self.type(dtype), 'int bits', f'return {result};')}({text})"

    def float_function(self, op: str, dtype: DType) -> str:
        return _FLOAT_FUNCTIONS.get(op, op) + (FLOATS[dtype].suffix if self.cuda else "")

    def division(self, op: str, dtype: DType) -> str:
        """A function for one of the four integer divisions, with any operands."""
        name = self.type(dtype)
        result = _SIGNED_DIVISIONS[op] if dtype.is_signed else "a / b" if op.endswith("div") else "a % b"
        result = result.format(type=name, unsigned=self.unsigned(dtype))
        return self.define(f"{op}_{dtype}", name, f"{name} a, {name} b", f"return b == 0 ? 0 : {result};")

    def natural_division(self, op: str, dtype: DType) -> str:
        """For operands that are not negative: unsigned division by a constant is a shift, or a multiply and a shift."""
        name, unsigned = self.type(dtype), self.unsigned(dtype)
        label, symbol = ("div", "/") if op == "floordiv" else ("mod", "%")
        label += "64" if dtype is INT64 else ""
        return self.define(label, name, f"{name} a, {name} b", f"return ({unsigned})a {symbol} ({unsigned})b;")

    def hardware_index(self, kind: Loop) -> str:
        if self.cuda:
            return kind.value
        return f"get_group_id({GRID.index(kind)})" if kind in GRID else f"get_local_id({BLOCK.index(kind)})"

    def aligned(self, declaration: str, boundary: int) -> str:
        if self.cuda:
            return f"__align__({boundary}) {declaration}"
        return f"{declaration} __attribute__((aligned({boundary})))"

    @property
    def barrier(self) -> str:
        return "__syncthreads();" if self.cuda else "barrier(CLK_LOCAL_MEM_FENCE);"


_RESERVED = re.compile(
    r"""(ty|cl|as|get|convert|image\w*|atomic|memory)_.*|.*_t|v(load|store).*|dim3|shared_memory
    |(u?(char|short|int|long|longlong)|float|double|half|bool|quad)(\d+(x\d+)?)?
    |(a?(sin|cos|tan)h?|atan2|exp|exp2|expm1|log|log2|log10|log1p|sqrt|erf|floor|ceil|trunc|rint|pow|fma|fmin|fmax|fabs|fmod)f?
    |alignas|alignof|and|and_eq|asm|assert|auto|barrier|bitand|bitor|break|case|catch|class|compl|complex|concept|const
    |const\w+|constant|continue|decltype|default|delete|do|\w+_cast|else|enum|explicit|export|extern|false|for|friend
    |generic|global|goto|if|imaginary|inline|kernel|linux|local|mutable|namespace|new|noexcept|not|not_eq|nullptr
    |operator|or|or_eq|pipe|private|protected|public|read_only|read_write|register|requires|restrict|return|signed
    |sizeof|static|static_assert|struct|switch|template|this|thread_local|throw|true|try|typedef|typeid|typename|typeof
    |uniform|union|unix|unroll|unsigned|using|vec_step|virtual|void|volatile|while|write_only|xor|xor_eq""",
    re.VERBOSE,
)


class Names:
    """Gives each variable and buffer of one launch its own identifier, whatever it was called."""

    def __init__(self) -> None:
        self._given: dict[object, str] = {}
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        stem = re.sub(r"[^a-z0-9]+", "_", wish.lower()).strip("_")[:40]
        if not stem[:1].isalpha() or _RESERVED.fullmatch(stem):
            stem = f"my_{stem}0"
        name = stem
        while name in self._taken or _RESERVED.fullmatch(name):
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"v{stem}{self._counts[stem]}" if _RESERVED.fullmatch(name) else f"{stem}{self._counts[stem]}"
        self._taken.add(name)
        return name

    def of(self, subject: object, wish: str) -> str:
        if subject not in self._given:
            self._given[subject] = self.fresh(wish)
        return self._given[subject]
