"""What `import` gives: our namespaces under every path that TVM's versions have had, and Unknown for the rest."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from compiler.findings import USE_OUR_SCHEDULES, Code
from compiler.frontend.primitives import script as primitives
from compiler.frontend.relax.names import R
from compiler.frontend.script import (
    arrays,
    command_line,
    drivers,
    externs,
    operators,
    python,
    qnn,
    relay,
    scalars,
    scan,
    te,
    topi,
    topi_conv,
    topi_nn,
    topi_pool,
)
from compiler.frontend.script.attributes import attribute
from compiler.frontend.script.session import current
from compiler.frontend.script.template import Config
from compiler.frontend.script.values import Builtin, Data, Failure, Host, Unknown, describe, unsupported
from compiler.frontend.tvmscript import names as tvmscript
from compiler.ir.tensor import Tensor
from compiler.ops import linalg

MATMUL = Builtin("@", lambda a, b: current().add(linalg.matmul(a, b), "matmul"), "builder")

_LAYERS = (topi_nn.NN, topi_conv.CONVOLUTIONS, topi_pool.POOLS)
_BACK_ENDS = [f"topi.{name}" for name in ("cuda", "x86", "arm_cpu", "mali", "gpu", "rocm")]
_TABLES: dict[str, Sequence[dict[str, Any]]] = {
    "tvm": (drivers.TVM, te.TE, externs.EXTERN, scan.SCAN),
    "tvm.contrib": (),
    "tvm.script": (tvmscript.SCRIPT,),
    "tvm.script.ir": (tvmscript.MODULES,),
    "typing": (tvmscript.TYPING,),
    "te.schedule": (drivers.SCHEDULE, te.TE),
    "tvm.contrib.blas": (externs.BLAS,),
    "tvm.runtime": (arrays.DEVICE, drivers.TVM, te.TE),
    "te": (te.ONLY_TE, te.TE, drivers.TVM, externs.EXTERN, scan.SCAN),
    "tir": (primitives.TIR, te.TE, drivers.TVM, externs.EXTERN),
    "topi": (topi.TOPI, *_LAYERS),
    "topi.nn": (*_LAYERS, topi.TOPI),
    **dict.fromkeys(_BACK_ENDS, (topi_conv.BACK_END, *_LAYERS, topi.TOPI)),
    "relay": (relay.RELAY, drivers.TVM),
    "relay.qnn": (qnn.QNN,),
    "target": (drivers.TARGET,),
    "autotvm": (drivers.AUTOTVM,),
    "auto_scheduler": (drivers.AUTO_SCHEDULER,),
    "numpy": (python.NUMPY, arrays.ARRAYS),
    "ml_dtypes": (python.NUMPY,),
    "tvm.nd": (arrays.DEVICE,),
    "sys": (),
    "os": (command_line.ENVIRONMENT,),
    "os.environ": (command_line.ENVIRONMENT,),
    "numpy.random": (arrays.RANDOM,),
    "math": (python.MATH,),
    "functools": (python.FUNCTOOLS,),
    "operator": (python.OPERATOR,),
    "itertools": (python.ITERTOOLS,),
    "collections": (python.COLLECTIONS,),
    "argparse": (command_line.ARGPARSE,),
    "numbers": (te.TE,),
}
_TVM_PARTS = {
    **dict.fromkeys(("tir", "tirx", "s_tir"), "tir"),
    **{name: name for name in ("te", "topi", "relay", "target", "autotvm", "auto_scheduler")},
}
_SUBMODULES: dict[str, dict[str, str]] = {
    "tvm": {
        **_TVM_PARTS,
        **dict.fromkeys(("expr", "intrin", "make", "generic", "tensor"), "tir"),
        **dict.fromkeys(("nd", "ndarray"), "tvm.nd"),
        "runtime": "tvm.runtime",
        "contrib": "tvm.contrib",
        "script": "tvm.script",
        "schedule": "te.schedule",
        **dict.fromkeys(("testing", "ir", "driver", "module", "container"), "tvm"),
    },
    "tvm.contrib": dict.fromkeys(externs.LIBRARIES, "tvm.contrib.blas"),
    "tvm.script": {"ir": "tvm.script.ir", "parser": "tvm.script"},
    "tvm.runtime": {"ndarray": "tvm.nd", "container": "tvm", "module": "tvm"},
    "te": {**dict.fromkeys(("op", "expr", "tensor", "generic", "operation"), "te"), "schedule": "te.schedule"},
    "tir": dict.fromkeys(("schedule", "op", "expr", "tensor", "generic", "operation"), "tir"),
    "topi": {
        **dict.fromkeys(("nn", "generic"), "topi.nn"),
        **{name.removeprefix("topi."): name for name in _BACK_ENDS},
        **dict.fromkeys(("utils", "util", "math", "transform", "broadcast", "reduction", "tensor", "cpp"), "topi"),
    },
    **{name: dict.fromkeys(("utils", "util", "elemwise", "pooling"), name) for name in ("topi.nn", *_BACK_ENDS)},
    "relay": {
        **dict.fromkeys(("nn", "op", "analysis", "expr", "ty", "function", "ir_pass", "Module"), "relay"),
        "qnn": "relay.qnn",
    },
    "relay.qnn": {"op": "relay.qnn"},
    "autotvm": dict.fromkeys(("task", "space"), "autotvm"),
    "auto_scheduler": {"workload_registry": "auto_scheduler"},
    "target": {"target": "target"},
    "os": {"environ": "os.environ"},
    "numpy": {"random": "numpy.random"},
}
_COMPUTING = ("te", "tir", "topi", "topi.nn", *_BACK_ENDS, "relay", "relay.qnn")
# Names in those modules that compile, schedule or test rather than compute.
_DRIVER_NAMES = (
    *("schedule", "Schedule", "testing", "transform", "analysis", "decl_", "ir_builder", "build", "create_executor"),
    *("optimize", "backend", "vm", "save_", "load_", "tag", "stmt", "PrimFunc", "TensorIntrin", "frontend"),
    *("GlobalVar", "functor", "PyStmt"),
    *("meta_schedule", "dlight", "tensor_intrin", "Trace", "BlockRV", "SBlockRV", "LoopRV"),
)
_FRAMEWORKS = ("torch", "torchvision", "tensorflow", "keras", "mxnet", "onnx", "transformers", "scipy")
_FORGOTTEN_IMPORTS = {
    "np": "numpy",
    "tirx": "tir",
    "s_tir": "tir",
    **{name: name for name in _TABLES if name != "target"},
}
_DRIVER_BUILTINS = frozenset({"open", "exit", "quit", "input", "eval", "exec", "type", "id", "object", "super"})
_ELSEWHERE = {"hybrid": "Write the computation with te.compute."}


@dataclass(frozen=True)
class Module(Host):
    label = "module"

    name: str

    def find(self, name: str) -> Any:
        if name == "relax" and self.name in ("tvm", "tvm.script"):
            return R
        if name in _SUBMODULES.get(self.name, ()):
            return Module(_SUBMODULES[self.name][name])
        if (self.name, name) == ("sys", "argv"):
            return command_line.argv()
        if (self.name, name) == ("sys", "modules"):
            return dict(current().modules)
        return next((table[name] for table in _TABLES[self.name] if name in table), None)

    def item(self, key: Any) -> Unknown:
        return current().unknown(f"an entry of {self.name}")

    def attribute(self, name: str) -> Any:
        if (found := self.find(name)) is not None:
            return found
        if self.name.startswith("topi") and ("schedule" in name or name == "traverse_inline"):
            return Builtin(name, lambda *_args, **_keywords: _topi_schedule(name), "tolerant")
        computing = self.name in _COMPUTING and not name.startswith(_DRIVER_NAMES)
        if not computing and not (self.name == "tvm" and name in _ELSEWHERE):
            return current().unknown(f"{self.name}.{name}", about="data" if self.name.startswith("numpy") else None)
        current().spend(500)
        close = get_close_matches(name[:50], [known for table in _TABLES[self.name] for known in table], 1, 0.8)
        hint = f"Did you mean {close[0]}?" if close else "Write it with te.compute, or export the model to ONNX."
        failure = unsupported(f"{self.name}.{name}", _ELSEWHERE.get(name, hint))
        failure.line = current().line
        return Unknown(failure.finding, "operator")


def _topi_schedule(name: str) -> Unknown:
    session = current()
    skipped = session.skip_schedule()
    if not session.keeps_schedule:
        return skipped
    message = f"the schedule comes from topi's {name[:80]}, which is part of TVM and not of the file"
    failure = Failure(message, "Let Tuneyard schedule it.", Code.UNSUPPORTED, session.line, USE_OUR_SCHEDULES)
    session.foreign_schedule = failure.finding
    if name == "traverse_inline":  # it changes a schedule that the script has made
        session.failures.append(failure.finding)
    return Unknown(failure.finding, "failure")


def has(package: str) -> bool:
    """Whether it is one of ours, which no file of the upload replaces."""
    return package in _TABLES and package not in ("target", "tir")


def load(path: str) -> Any:
    first, *rest = path.split(".")
    if not has(first):
        message = f"the computation depends on the module {path[:80]}, which is not in the upload"
        hint = "If it is yours, give a zip or a folder with both files. Otherwise write out the value that it gives."
        if first in sys.stdlib_module_names or first in _FRAMEWORKS:
            message = f"the computation depends on the module {path[:80]}, which is not run"
            hint = "Write out the value that it gives; data goes in as an input."
        else:
            current().absent.setdefault(path, current().line)
        return Unknown(Failure(message, hint, Code.UNSUPPORTED, current().line).finding, "foreign", "module")
    value: Any = Module(first)
    for name in rest:
        # In `from tvm.topi.nn.pad import pad`, the first `pad` is a file and not the function.
        value = value if isinstance(found := attribute(value, name), Builtin) else found
    return value


def unbound(name: str, starred: Sequence[Any]) -> Any:
    """A name that the script has not bound."""
    for module in starred:
        if isinstance(module, Module) and (found := module.find(name)) is not None:
            return found
    if name in python.BUILTINS:
        return python.BUILTINS[name]
    if name in ("R", "relax"):
        return R
    if name in _FORGOTTEN_IMPORTS:
        return Module(_FORGOTTEN_IMPORTS[name])
    if name in tvmscript.UNIMPORTED:
        return tvmscript.UNIMPORTED[name]
    if name == "sch" and (schedule := primitives.implied_schedule()) is not None:
        return schedule
    if name in _DRIVER_BUILTINS:
        return current().unknown(f"{name}()")
    hint = "Define it above this line. If it comes from a module of yours, give a zip or a folder with both files."
    return Unknown(Failure(f"the name {name[:80]} is not defined", hint, line=current().line).finding, "foreign")


def store(container: Any, key: Any, value: Any) -> None:
    """`container[key] = value`."""
    if isinstance(container, Config):
        container.entities[key] = value
    elif isinstance(container, list | dict):
        if isinstance(key, Unknown):
            raise key.needed()
        container[key] = operators.items(value) if isinstance(key, slice) else value
        operators.check_length(len(container))
    elif isinstance(container, Data):
        container.forget()
        current().data_uses += 1
    elif not isinstance(container, Unknown | drivers.Program | Module):
        failure = unsupported(f"assigning to an element of {describe(container)}", "Define it with te.compute.")
        failure.hard = isinstance(container, Tensor | scalars.Row)
        raise failure
