"""Runs a reading's rungs in NumPy as an artifact would, with NaN or huge numbers in all unused memory."""

import numpy as np

from compiler import reference
from compiler.ir import formula
from compiler.ir.ports import Role


class Refused(Exception):
    """No rung serves these inputs."""


def _corner(shape):
    return tuple(map(slice, shape))


def _shape(form, sizes):
    return tuple(formula.evaluate(extent, sizes) for extent in form.extents)


def _sizes(workload, inputs):
    """None unless the rung serves these inputs."""
    sizing, sizes = workload.sizing, {}
    ports = [(form, inputs[x.name].shape) for x, form in zip(workload.inputs[:-1], sizing.inputs)]
    for form, shape in ports:
        sizes |= {extent: size for extent, size in zip(form.extents, shape) if isinstance(extent, str)}
    fits = (
        all(low <= sizes[name] <= high for name, (low, high) in sizing.ranges.items())
        and all(_shape(form, sizes) == shape for form, shape in ports)
        and all(formula.evaluate(a, sizes) == formula.evaluate(b, sizes) for a, b in sizing.equal)
        and all(inputs[name].item() == value for name, value in sizing.flags.items())
    )
    return sizes if fits else None


def _staged(x, form, array):
    junk = np.nan if x.dtype.is_float else x.dtype.limits[1]
    room = np.full(x.shape, junk, x.dtype.numpy)
    if form.role is Role.STATE:
        room[_corner(array.shape)] = array
    else:
        room.reshape(-1)[: array.size] = array.reshape(-1)
    return room


def _in_numpy(workload, given):
    return reference.evaluate(workload.outputs, given)


def run(reading, inputs, evaluate=_in_numpy):
    """Every output by name. State is given and returned like any other array."""
    for workload in reading.workloads:
        if workload.sizing is None:
            if all(x.shape == inputs[x.name].shape for x in workload.inputs):
                results = evaluate(workload, {x: inputs[x.name] for x in workload.inputs})
                return dict(zip(workload.output_names, results))
        elif (sizes := _sizes(workload, inputs)) is not None:
            return _results(workload, sizes, inputs, evaluate)
    raise Refused({name: array.shape for name, array in inputs.items()})


def _results(workload, sizes, inputs, evaluate):
    sizing, (*arrays, port) = workload.sizing, workload.inputs
    given = {x: _staged(x, form, inputs[x.name]) for x, form in zip(arrays, sizing.inputs)}
    given[port] = np.array([sizes[name] for name in sizing.ranges], np.int32)
    ports = list(zip(workload.output_names, sizing.outputs, evaluate(workload, given)))
    sizes = sizes | {name: value.item() for name, form, value in ports if form.role is Role.COUNT}
    results = {}
    for name, form, value in ports:
        shape = _shape(form, sizes)
        if form.role is Role.ARRAY:
            results[name] = value.reshape(-1)[: np.prod(shape, dtype=int)].reshape(shape)
        elif form.role is Role.STATE:
            results[name] = inputs[form.becomes] if value.shape == (0,) else value[_corner(shape)]
    return results
