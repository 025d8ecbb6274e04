"""`relax.frontend.nn` as a script imports it: its layers and its operators, in terms of Relax's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from compiler.frontend.relax.layers import LAYERS
from compiler.frontend.relax.modules import SPEC, ModuleList, Parameter, described, module_class
from compiler.frontend.relax.operators import RELAX
from compiler.frontend.relax.programs import call_tir
from compiler.frontend.script import attributes, operators, topi_nn
from compiler.frontend.script.functions import Instance, call
from compiler.frontend.script.scalars import whole, wholes
from compiler.frontend.script.session import current
from compiler.frontend.script.signatures import named
from compiler.frontend.script.topi import Operators, as_tensor
from compiler.frontend.script.values import Builtin, Host, Namespace, Record, Unknown, leaves, unsupported
from compiler.frontend.script.windows import SPATIAL, per_axis
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor

_OPERATORS, _CONTAINERS = Operators("nn"), Namespace("nn", "builder")

# Operators


def _add(name: str, function: Callable[..., Any]) -> None:
    """Each also takes a name for its result."""
    _OPERATORS.add(name, lambda *args, name=None, **keywords: function(*args, **keywords))


def _relax(name: str, *args: Any, **keywords: Any) -> Any:
    return (RELAX.get(name) or LAYERS[name]).function(*args, **keywords)


for _names, _parameters in {
    "add subtract multiply divide matmul less less_equal greater greater_equal equal not_equal": "a b",
    "sum max min broadcast_to permute_dims reshape repeat take astype relu relu6 silu sigmoid softmax softplus": "x",
    "prelu tanh exp log floor negative square sqrt rms_norm": "x",
    "maximum minimum where cumsum": "",
    "split": "ary",
}.items():
    for _name in _names.split():
        _add(_name, named((RELAX.get(_name) or LAYERS[_name]).function, _parameters))
_add("permute", partial(_relax, "permute_dims"))
_add("unsqueeze", lambda x, dim: _relax("expand_dims", x, dim))
_add("squeeze", lambda x, axis=-1: _relax("squeeze", x, axis))
_add("concat", lambda x, dim: _relax("concat", x, dim))
_add("chunk", lambda x, chunks, dim=0: _relax("split", x, chunks, dim))
_add("triu", lambda x, diagonal=0: _relax("triu", x, diagonal))
_add("pad", lambda x, pad, mode="constant", value=0.0: _relax("pad", x, pad, mode, value))
_add("gelu", lambda x, approximate=None: _relax("gelu_tanh" if approximate == "tanh" else "gelu", x))
_add("full", lambda shape, fill_value, dtype="float32": _relax("full", shape, fill_value, dtype))
_add("zeros", lambda shape, dtype="float32": _relax("zeros", shape, dtype))
_add("ones", lambda shape, dtype="float32": _relax("ones", shape, dtype))
_add("arange", lambda start, end=None, step=1, dtype="float32": _relax("arange", start, end, step, dtype))


def _biased(x: Tensor, bias: Any, axis: int = -1) -> Tensor:
    return x if bias is None else _relax("add", x, topi_nn.along(bias, x, axis))


def _conv(
    rank: int,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    data_layout: Any = "",
) -> Tensor:
    result = _relax(f"conv{rank}d", x, weight, stride, padding, dilation, groups, data_layout)
    return _biased(result, bias, (data_layout or "NC").index("C"))


def _layer_norm(x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Tensor:
    return topi_nn.layer_norm(x, weight, bias, list(range(-len(wholes(normalized_shape)), 0)), eps)


def _group_norm(
    x: Any, num_groups: Any, weight: Any, bias: Any, eps: Any = 1e-5, channel_axis: Any = 1, axes: Any = None
) -> Tensor:
    over = list(range(2, len(as_tensor(x).shape))) if axes is None else axes
    return _relax("group_norm", x, weight, bias, num_groups, channel_axis, over, eps)


def _tensor_expr_op(tensor_expr_func: Any, name_hint: Any, args: Any, attrs: Any = None) -> Any:
    given = [as_tensor(x) if isinstance(x, Parameter) else x for x in operators.items(args)]
    return call(tensor_expr_func, given)


for _rank in SPATIAL:
    _add(f"conv{_rank}d", partial(_conv, _rank))
_add("layer_norm", _layer_norm)
_add("group_norm", _group_norm)
_add("tensor_expr_op", _tensor_expr_op)
_add(
    "tensor_ir_op",
    lambda func, name_hint, args, out: call_tir(func, [x for x in leaves(args) if not isinstance(x, int | Size)], out),
)
_OPERATORS.add("extern", lambda name, args, out: call_tir(name, args, out))


def _with_sizes(name: str, x: Tensor, *sizes: Any) -> Tensor:
    return call(_OPERATORS[name], [x, list(sizes)])


def _with_number(name: str, x: Tensor, other: Any) -> Tensor:
    return call(_OPERATORS[name], [x, operators.adapted(other, x)])


attributes.TENSOR_METHODS.update({name: partial(_with_sizes, name) for name in ("reshape", "permute_dims")})
attributes.TENSOR_METHODS.update({name: partial(_with_number, name) for name in ("maximum", "minimum")})
attributes.TENSOR_METHODS["repeat"] = lambda *args, **keywords: call(_OPERATORS["repeat"], args, keywords)

# Layers. Each sets the attributes that TVM's has, since a script may read or replace them.


def _optional(wanted: Any, shape: Any, dtype: Any) -> Parameter | None:
    return Parameter.of(shape, dtype) if wanted else None


def _new_linear(
    layer: Instance, in_features: Any, out_features: Any, bias: Any = True, dtype: Any = None, out_dtype: Any = None
) -> None:
    layer.fields.update(in_features=in_features, out_features=out_features, out_dtype=out_dtype)
    layer.fields["weight"] = Parameter.of((out_features, in_features), dtype)
    layer.fields["bias"] = _optional(bias, [out_features], out_dtype or dtype)


def _new_conv(
    rank: int,
    layer: Instance,
    in_channels: Any,
    out_channels: Any,
    kernel_size: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    bias: Any = True,
    dtype: Any = None,
    data_layout: Any = "",
) -> None:
    layer.fields.update(in_channels=in_channels, out_channels=out_channels, kernel_size=kernel_size, stride=stride)
    layer.fields.update(padding=padding, dilation=dilation, groups=groups, data_layout=data_layout)
    shape = (out_channels, whole(in_channels) // whole(groups), *per_axis(kernel_size, rank, "kernel_size"))
    layer.fields.update(weight=Parameter.of(shape, dtype), bias=_optional(bias, [out_channels], dtype))


def _new_layer_norm(
    layer: Instance, normalized_shape: Any, eps: Any = 1e-5, elementwise_affine: Any = True, dtype: Any = None
) -> None:
    layer.fields.update(normalized_shape=normalized_shape, eps=eps)
    layer.fields.update({name: _optional(elementwise_affine, [normalized_shape], dtype) for name in ("weight", "bias")})


def _new_rms_norm(
    layer: Instance, hidden_size: Any, axes: Any, epsilon: Any = 1e-5, bias: Any = True, dtype: Any = None
) -> None:
    layer.fields.update(axes=axes, epsilon=epsilon)
    layer.fields.update(weight=Parameter.of([hidden_size], dtype), bias=_optional(bias, [hidden_size], dtype))


def _new_group_norm(
    layer: Instance, num_groups: Any, num_channels: Any, eps: Any = 1e-5, affine: Any = True, dtype: Any = None
) -> None:
    layer.fields.update(num_groups=num_groups, num_channels=num_channels, eps=eps)
    layer.fields.update({name: _optional(affine, [num_channels], dtype) for name in ("weight", "bias")})


def _new_embedding(layer: Instance, num: Any, dim: Any, dtype: Any = None) -> None:
    layer.fields.update(num=num, dim=dim, weight=Parameter.of((num, dim), dtype))


def _forward(operator: Builtin, fields: str) -> Callable[..., Any]:
    """Calls it with the input, these attributes of the layer, and any further arguments."""

    def forward(layer: Instance, x: Any, *args: Any, **keywords: Any) -> Any:
        held = [layer.fields[name] for name in fields.split()]
        return call(operator, [x, *held, *args], keywords)

    return forward


_STAGES = Operators("nn")
_STAGES.add("linear", partial(_relax, "linear"))
_STAGES.add("rms_norm", lambda x, weight, bias, axes, eps: _biased(_relax("rms_norm", x, weight, axes, eps), bias))
_STAGES.add("embedding", lambda x, weight: _relax("take", weight, x, 0))
_WINDOW = "weight bias stride padding dilation groups data_layout"
# Each layer's constructor, its operator, and the attributes that it passes to that.
_LAYERS: dict[str, tuple[Callable[..., None], Builtin, str]] = {
    "Linear": (_new_linear, _STAGES["linear"], "weight bias out_dtype"),
    **{f"Conv{rank}D": (partial(_new_conv, rank), _OPERATORS[f"conv{rank}d"], _WINDOW) for rank in SPATIAL},
    "LayerNorm": (_new_layer_norm, _OPERATORS["layer_norm"], "normalized_shape weight bias eps"),
    "RMSNorm": (_new_rms_norm, _STAGES["rms_norm"], "weight bias axes epsilon"),
    "GroupNorm": (_new_group_norm, _OPERATORS["group_norm"], "num_groups weight bias eps"),
    "Embedding": (_new_embedding, _STAGES["embedding"], "weight"),
    **{name: (lambda layer: None, _OPERATORS[name.lower()], "") for name in ("ReLU", "SiLU", "GELU")},
    "Identity": (lambda layer: None, Builtin("nn.Identity", lambda x: x), ""),
}

_CONTAINERS.add("Parameter", Parameter.of)
_CONTAINERS.add("ModuleList ParameterList", lambda modules=(): ModuleList(operators.items(modules)))
_CONTAINERS["spec"] = Record(SPEC)
_CONTAINERS.add("Tensor", lambda: None)
_CONTAINERS["Tensor"].members.update(
    placeholder=Builtin("nn.Tensor.placeholder", lambda shape, dtype, name=None: described(shape, dtype)),
    from_scalar=Builtin("nn.Tensor.from_scalar", lambda data, dtype: call(RELAX["full"], [(), data, dtype]), "builder"),
)


@dataclass(frozen=True)
class Frontend(Host):
    """`relax.frontend`; with `inside`, its `nn` or one of that package's files."""

    label = "module"

    inside: bool = False

    def attribute(self, name: str) -> Any:
        if name == "nn" or (self.inside and name in ("op", "core", "modules")):
            return Frontend(True)
        if not self.inside:
            return current().unknown(f"relax.frontend.{name}")
        if name == "Module":
            return module_class()
        if name in _LAYERS:
            new, operator, fields = _LAYERS[name]
            return module_class(name, __init__=new, forward=_forward(operator, fields))
        if found := _OPERATORS.get(name) or _CONTAINERS.get(name):
            return found
        failure = unsupported(f"nn.{name[:80]}", "Give the text of the exported module's script(), or an ONNX model.")
        failure.line = current().line
        return Unknown(failure.finding, "operator")
