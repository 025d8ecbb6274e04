"""What is said of a model whose import failed."""

from collections.abc import Sequence
from dataclasses import replace

from compiler.findings import Code, Finding
from compiler.frontend.onnx.model import Model
from compiler.frontend.onnx.proposal import propose
from compiler.options import Options


def with_cut(whole: Model, model: Model, findings: Sequence[Finding], options: Options) -> list[Finding]:
    """Give each unsupported node's finding the one cut that avoids them all."""
    avoided = {found.node for found in findings if found.code == Code.UNSUPPORTED and found.node}
    fix = propose(whole, model, avoided, options) if avoided else None

    def advised(found: Finding) -> Finding:
        if fix and found.code == Code.UNSUPPORTED and found.node:
            return found.advised(found.advice or "Cut the model there, and run the rest in your own code.", fix)
        return replace(
            found, hint=found.hint or "Export the model without it; docs/operators.md lists what is supported."
        )

    return list(map(advised, findings))
