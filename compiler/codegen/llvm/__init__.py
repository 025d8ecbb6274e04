"""Prints the loop IR as LLVM IR, with explicit vectors. Local buffers need LLVM's SROA pass to become registers."""

from compiler.codegen.llvm.function import Line
from compiler.codegen.llvm.launch import LaunchPrinter
from compiler.codegen.source import Source
from compiler.ir.loop import Program
from compiler.ir.printer import format_program
from compiler.targets import Target


def emit(program: Program, target: Target, prefix: str = "") -> Source:
    numbers = format_program(program).numbers
    declarations: dict[str, None] = {}
    lines: list[Line] = []
    for launch in program.launches:
        lines += LaunchPrinter(launch, target, numbers, declarations).lines(prefix + launch.name)
    bits = target.vector_bytes * 8
    attributes = f'attributes #0 = {{ nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" }}'
    lines += [(text, 0) for text in (*declarations, attributes)]
    ir_lines = {number: ir_line for number, (_, ir_line) in enumerate(lines, 1) if ir_line}
    return Source("llvm", "".join(f"{text}\n" for text, _ in lines), ir_lines)
