"""The models of model_zoo.py under torch.compile on a GPU, each in the forms that can be its fastest.

Weights are frozen and no mask is built: the benchmark's masks are causal or all ones. A decoder writes its new key and
value into a cache that stays in place. The caller captures each form in a CUDA graph.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import harness
import model_zoo
import torch
import transformers
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

ATTENTIONS = {
    torch.float16: {"cuDNN attention": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION},
    torch.float32: {"memory-efficient attention": SDPBackend.EFFICIENT_ATTENTION},
}
TOLERANCES = {torch.float16: 3e-2, torch.float32: 1e-3}
Run = Callable[[], Any]
Quiet = Callable[[], AbstractContextManager[object]]


def unmasked(module: Any, query: Any, key: Any, value: Any, mask: None, scaling: float | None = None, **_: Any) -> Any:
    """transformers builds no mask for an attention that it does not know."""
    causal, grouped = query.shape[2] > 1 and module.is_causal, query.shape[1] != key.shape[1]
    if grouped and query.dtype == torch.float32:  # no float32 kernel takes grouped heads
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        grouped = False
    result = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=causal, scale=scaling, enable_gqa=grouped
    )
    return result.transpose(1, 2).contiguous(), None


class StaticCache:
    """Has room for one more token. Unlike transformers' own it needs no mask, since no place in it stays empty."""

    def __init__(self, cached: list[Any]) -> None:
        self.tensors = [torch.nn.functional.pad(tensor, (0, 0, 0, 1)) for tensor in cached]
        self.place = torch.tensor([model_zoo.CACHED], device=cached[0].device)

    def get_seq_length(self, *_: Any) -> int:
        return model_zoo.CACHED

    def update(self, key: Any, value: Any, layer: int, *_: Any, **__: Any) -> Any:
        keys, values = self.tensors[2 * layer : 2 * layer + 2]
        keys[:, :, self.place], values[:, :, self.place] = key, value
        return keys, values


def forms(name: model_zoo.Name, quiet: Quiet = nullcontext, device: str = "cuda") -> Iterator[tuple[str, Run]]:
    """Each compiled form by its label, checked against the plain model. Raises RuntimeError.

    A first run times kernels and algorithms to choose among them, so it happens within `quiet()`.
    """
    harness.strict_torch()
    warnings.filterwarnings("ignore", "TensorFloat32|Warning: Profiler")
    with torch.device(device):
        plain, inputs, (output, *_) = model_zoo.exportable(name)
    for module in plain.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.register_forward_hook(_keep_tables)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        expected = plain(*inputs.values())
    expected = expected[0] if isinstance(expected, tuple) else expected
    model, dtype = plain.model, expected.dtype
    given = {key: x for key, x in inputs.items() if "mask" not in key and not key.startswith("past_")}
    if cached := [x for key, x in inputs.items() if key.startswith("past_")]:
        given["past_key_values"] = StaticCache(cached)

    def compiled(label: str, given: dict[str, Any]) -> tuple[str, Run]:
        function = torch.compile(lambda given: model(**given)[output], backend=_backend(quiet), fullgraph=True)
        error = float((function(given) - expected).abs().max() / expected.abs().max())
        if not error <= TOLERANCES[dtype]:
            raise RuntimeError(f"torch.compile with {label} differs from the plain model by {error:.3g}")
        return label, lambda: function(given)

    config.freezing = True
    if name.base in model_zoo.CONVOLUTIONAL:
        if dtype == torch.float32:  # Only tensor cores are sure to prefer channels last.
            with config.patch(layout_optimization=False):
                yield compiled("channels first", given)
        model.to(memory_format=torch.channels_last)
        yield compiled("channels last", {k: x.contiguous(memory_format=torch.channels_last) for k, x in given.items()})
        return
    transformers.AttentionInterface.register("unmasked", unmasked)
    model.config._attn_implementation = "unmasked"
    label = _fastest_attention(lambda: model(**given), dtype, quiet)
    with _attending(ATTENTIONS[dtype][label]):
        yield compiled(label, given)


def _attending(kernel: SDPBackend) -> AbstractContextManager[object]:
    return sdpa_kernel([kernel, SDPBackend.MATH], set_priority=True)


def _fastest_attention(run: Run, dtype: torch.dtype, quiet: Quiet) -> str:
    """Found on the model before it is compiled, which takes a minute for each."""
    if len(ATTENTIONS[dtype]) == 1:
        return next(iter(ATTENTIONS[dtype]))
    timers = {}
    for label, kernel in ATTENTIONS[dtype].items():
        with _attending(kernel):
            run()
            with quiet():
                timers[label] = harness.graph_timer(run, torch.cuda.Stream(), 1)
    with quiet():
        times = harness.interleaved(timers, 5)
    return min(times, key=times.__getitem__)


def _keep_tables(rotary: Any, _: Any, tables: tuple[Any, Any]) -> None:
    """The positions are fixed, so as in the exported model, the sines and cosines are constants."""
    rotary._forward_hooks.clear()
    rotary.cosines, rotary.sines = (torch.nn.Buffer(table) for table in tables)
    rotary.forward = lambda *_, **__: (rotary.cosines, rotary.sines)


def _backend(quiet: Quiet) -> Callable[[Any, Any], Any]:
    """Inductor, as `torch.compile` calls it by default."""

    def backend(graph: Any, examples: Any) -> Any:
        code, guards = compile_fx(graph, examples), [quiet]

        def run(*arguments: Any) -> Any:
            with guards.pop()() if guards else nullcontext():
                return code(*arguments)

        return run

    return backend


def kernel_times(run: Run) -> list[tuple[str, int, float]]:
    """Each CUDA kernel of one run: its name, its calls and their microseconds in all, the longest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    events = [(one.key, one.count, one.device_time_total) for one in profile.key_averages() if one.device_time_total]
    return sorted(events, key=lambda event: -event[2])
