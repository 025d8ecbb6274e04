"""CPU instruction sets: the features that generated code may use, and the CPUs that have them."""

from collections.abc import Iterable
from dataclasses import dataclass

from compiler.targets.target import Target

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@dataclass(frozen=True)
class Feature:
    """One of LLVM's features, and the bit that shows it: in CPUID on x86, in AT_HWCAP (leaf 1) or AT_HWCAP2 on Arm."""

    needs: str  # the features that it implies
    leaf: int
    bit: int
    register: str = "eax"
    subleaf: int = 0


FEATURES = {
    X86: {
        "sse2": Feature("", 1, 26, "edx"),
        "sse3": Feature("sse2", 1, 0, "ecx"),
        "ssse3": Feature("sse3", 1, 9, "ecx"),
        "sse4.1": Feature("ssse3", 1, 19, "ecx"),
        "sse4.2": Feature("sse4.1", 1, 20, "ecx"),
        "popcnt": Feature("", 1, 23, "ecx"),
        "movbe": Feature("", 1, 22, "ecx"),
        "bmi": Feature("", 7, 3, "ebx"),
        "bmi2": Feature("", 7, 8, "ebx"),
        "lzcnt": Feature("", 0x80000001, 5, "ecx"),
        "avx": Feature("sse4.2", 1, 28, "ecx"),
        "f16c": Feature("avx", 1, 29, "ecx"),
        "fma": Feature("avx", 1, 12, "ecx"),
        "avx2": Feature("avx", 7, 5, "ebx"),
        "avxvnni": Feature("avx2", 7, 4, "eax", subleaf=1),
        "avx512f": Feature("avx2 fma f16c", 7, 16, "ebx"),
        "avx512dq": Feature("avx512f", 7, 17, "ebx"),
        "avx512cd": Feature("avx512f", 7, 28, "ebx"),
        "avx512bw": Feature("avx512f", 7, 30, "ebx"),
        "avx512vl": Feature("avx512f", 7, 31, "ebx"),
        "avx512vbmi": Feature("avx512bw", 7, 1, "ecx"),
        "avx512vnni": Feature("avx512f", 7, 11, "ecx"),
        "avx512bf16": Feature("avx512bw", 7, 5, "eax", subleaf=1),
        "amx-tile": Feature("", 7, 24, "edx"),
        "amx-int8": Feature("amx-tile", 7, 25, "edx"),
        "amx-bf16": Feature("amx-tile", 7, 22, "edx"),
    },
    ARM: {
        "neon": Feature("", 1, 1),
        "fullfp16": Feature("neon", 1, 10),
        "dotprod": Feature("neon", 1, 20),
        "i8mm": Feature("neon", 2, 13),
    },
}
# A CPU's name makes LLVM assume these too. They stay off, so that the list above is all that an artifact must check.
UNUSED = {
    X86: """sse4a fma4 xop tbm adx gfni pclmul vpclmulqdq avxifma avxneconvert avxvnniint8 avxvnniint16 avx512ifma
    avx512vbmi2 avx512bitalg avx512vpopcntdq avx512fp16 avx512vp2intersect avx10.1 avx10.2 egpr ndd ppx
    push2pop2 ccmp nf cf zu amx-fp16 amx-complex""",
    ARM: "sve sve2 sme bf16 fp16fml rdm complxnum fptoint jsconv sha3 mops cssc flagm altnzcv",
}

_V2 = "sse4.2 popcnt"
_V3 = f"{_V2} avx2 fma f16c bmi bmi2 lzcnt movbe"
_V4 = f"{_V3} avx512dq avx512cd avx512bw avx512vl"
_NAMES = {
    X86: {
        "x86-64 generic": "sse2",
        "x86-64-v2 nehalem corei7 westmere silvermont goldmont tremont": _V2,
        "sandybridge corei7-avx": f"{_V2} avx",
        "ivybridge core-avx-i": f"{_V2} f16c",
        "x86-64-v3 core-avx2 haswell broadwell skylake znver1 znver2 znver3": _V3,
        "alderlake raptorlake meteorlake arrowlake lunarlake sierraforest": f"{_V3} avxvnni",
        "x86-64-v4 skylake-avx512 skx": _V4,
        "cascadelake": f"{_V4} avx512vnni",
        "cooperlake": f"{_V4} avx512vnni avx512bf16",
        "icelake-client icelake-server tigerlake rocketlake": f"{_V4} avx512vnni avx512vbmi",
        "znver4": f"{_V4} avx512vnni avx512vbmi avx512bf16",
        "znver5": f"{_V4} avx512vnni avx512vbmi avx512bf16 avxvnni",
        "sapphirerapids emeraldrapids graniterapids": (
            f"{_V4} avx512vnni avx512vbmi avx512bf16 avxvnni amx-int8 amx-bf16"
        ),
    },
    ARM: {
        "generic cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73 thunderx2t99": "neon",
        "carmel a64fx": "fullfp16",
        "cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a78ae cortex-x1 neoverse-n1 tsv110 apple-m1": (
            "fullfp16 dotprod"
        ),
        "cortex-a510 cortex-a710 cortex-a715 cortex-x2 neoverse-n2 neoverse-v1 neoverse-v2 ampere1 apple-m2": (
            "fullfp16 dotprod i8mm"
        ),
    },
}
CPUS = {
    triple: {name: tuple(features.split()) for names, features in table.items() for name in names.split()}
    for triple, table in _NAMES.items()
}


def triple_of(machine: str) -> str | None:
    """Our triple for an architecture's name, as `uname -m` or a triple's first part spells it."""
    return {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}.get(machine.lower())


def implied(triple: str, features: Iterable[str]) -> set[str]:
    """The features with all that they imply."""
    table = FEATURES[triple]
    return {each for name in features for each in {name} | implied(triple, table[name].needs.split())}


def cpu_target(
    name: str,
    triple: str,
    arch: str,
    features: Iterable[str],
    cores: int = 4,
    caches: tuple[int, int, int] | None = None,
    memory_bytes: int = 0,
) -> Target:
    """A CPU whose vector shape and rough speed follow from its features. Features that we never use are dropped."""
    enabled = implied(triple, {*features, "sse2", "neon"} & FEATURES[triple].keys())
    vector_bytes = 64 if "avx512f" in enabled else 32 if "avx" in enabled else 16
    fused = triple == ARM or "fma" in enabled
    l1_bytes, l2_bytes, l3_bytes = caches or (32 << 10, (1024 if vector_bytes == 64 else 256) << 10, 8 << 20)
    return Target(
        "cpu",
        name,
        arch,
        tuple(sorted(enabled)),
        cores=cores,
        memory_bytes=memory_bytes,
        gflops=cores * (3.0 if triple == X86 else 2.4) * vector_bytes / (1 if fused else 2),
        bandwidth=min(12.0 * cores, 100.0),
        triple=triple,
        vector_bytes=vector_bytes,
        vector_registers=32 if triple == ARM or vector_bytes == 64 else 16,
        l1_bytes=l1_bytes,
        l2_bytes=l2_bytes,
        l3_bytes=l3_bytes,
        threads=cores,
    )
