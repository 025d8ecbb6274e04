"""How the inputs and outputs of two readings, or of two artifacts, differ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from compiler.frontend.reading import Reading, Signature
from compiler.options import Options
from compiler.tune.sizes import size_text
from tasks.storable import one_line

MOST_LISTED = 6
Size = int | str | None
SameSize = Callable[[Size, Size], bool]


def between_readings(old: Reading, old_options: Options, new: Reading, new_options: Options) -> list[str]:
    """A size that the runs' options chose is no difference between their files."""
    was, now = _chosen(old_options), _chosen(new_options)
    other_arguments = old_options.args != new_options.args
    resized = other_arguments or _sizes(old_options) != _sizes(new_options)

    def same_input(a: Size, b: Size) -> bool:
        return other_arguments or a == b or all(not isinstance(n, int) or n in set_ for n, set_ in ((a, was), (b, now)))

    def same_output(a: Size, b: Size) -> bool:
        return resized or same_input(a, b)

    inputs = _between("input", old.inputs, new.inputs, same_input)
    return _shortened([*inputs, *_between("output", old.outputs, new.outputs, same_output)])


def interface(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What a program that calls an artifact depends on."""
    general = {side: manifest[side] for side in ("inputs", "outputs") if "ranges" in manifest}
    return {"prefix": manifest.get("prefix"), "variants": manifest.get("variants", []), **general}


def between_interfaces(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """What would break a caller of the old artifact. Further sizes would not."""
    if not (old["variants"] and new["variants"]):
        return []
    ends = [(variant, end) for variant in old["variants"] for end in _ends(variant)]
    serving = [
        (variant, end, next((one for one in new["variants"] if _serves(one, end)), None)) for variant, end in ends
    ]
    lost = dict.fromkeys(size_text(end) for _, end, other in serving if end and other is None)
    found = [f"it is not built for {size}" for size in lost]
    pairs = [(variant, other) for variant, _, other in serving if other]
    before, after = pairs[0] if pairs else (old["variants"][0], new["variants"][0])
    before, after = (old if "inputs" in old else before), (new if "inputs" in new else after)

    def same(a: Size, b: Size) -> bool:
        return a == b or not isinstance(b, int)

    for role in ("input", "output"):
        found += _between(role, _signatures(before[f"{role}s"]), _signatures(after[f"{role}s"]), same)
    if old["prefix"] != new["prefix"]:
        found.append(f"its C symbols start with {new['prefix']}, not {old['prefix']}")
    return _shortened(found)


def _ends(variant: Mapping[str, Any]) -> list[dict[str, int]]:
    """Its least sizes and its largest."""
    return [variant["dims"] | {name: span[end] for name, span in variant.get("ranges", {}).items()} for end in (0, 1)]


def _serves(variant: Mapping[str, Any], sizes: Mapping[str, int]) -> bool:
    least, most = _ends(variant)
    return least.keys() == sizes.keys() and all(least[name] <= size <= most[name] for name, size in sizes.items())


def _signatures(ports: Sequence[Mapping[str, Any]]) -> list[Signature]:
    return [Signature(port["name"], port["dtype"], tuple(port.get("extents", port["shape"]))) for port in ports]


def _sizes(options: Options) -> tuple[Any, ...]:
    return options.dimensions, options.shapes


def _chosen(options: Options) -> set[int]:
    return {
        size for sizes in (*options.dims.values(), *options.ranges.values(), *options.shapes.values()) for size in sizes
    }


def _between(role: str, old: Sequence[Signature], new: Sequence[Signature], same: SameSize) -> Iterator[str]:
    was, now = ({one_line(port.name, 80): port for port in ports} for ports in (old, new))
    for name, port in was.items():
        if name not in now:
            yield f"the {role} {name} is gone"
        elif port.dtype != now[name].dtype or not _same_shape(port, now[name], same):
            yield f"the {role} {name} is {_described(now[name])}, not {_described(port)}"
    yield from (f"the {role} {name}, {_described(port)}, is new" for name, port in now.items() if name not in was)
    if was.keys() == now.keys() and list(was) != list(now):
        yield f"the {role}s come in another order"


def _same_shape(old: Signature, new: Signature, same: SameSize) -> bool:
    if old.shape is None or new.shape is None:
        return True
    return len(old.shape) == len(new.shape) and all(map(same, old.shape, new.shape))


def _described(port: Signature) -> str:
    sizes = ", ".join("?" if size is None else one_line(str(size), 40) for size in port.shape or ())
    return port.dtype if port.shape is None else f"{port.dtype}[{sizes}]"


def _shortened(found: list[str]) -> list[str]:
    if len(found) <= MOST_LISTED + 1:
        return found
    return [*found[:MOST_LISTED], f"there are {len(found) - MOST_LISTED:,} more differences"]
