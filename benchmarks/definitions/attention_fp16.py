"""Attention in half precision, as fused libraries define it: the scores and the softmax are in single precision."""

from tvm import te

batch, heads, tokens, width = te.var("batch"), te.var("heads"), te.var("tokens"), te.var("width")
q, k, v = (te.placeholder((batch, heads, tokens, width), name=name, dtype="float16") for name in "qkv")
d, r, s, t = (te.reduce_axis((0, extent)) for extent in (width, tokens, tokens, tokens))
square, rows = (batch, heads, tokens, tokens), (batch, heads, tokens)
dot = te.compute(
    square, lambda b, h, i, j: te.sum(q[b, h, i, d].astype("float32") * k[b, h, j, d].astype("float32"), axis=d)
)
scores = te.compute(square, lambda b, h, i, j: dot[b, h, i, j] * width**-0.5)
top = te.compute(rows, lambda b, h, i: te.max(scores[b, h, i, r], axis=r))
raised = te.compute(square, lambda b, h, i, j: te.exp(scores[b, h, i, j] - top[b, h, i]))
total = te.compute(rows, lambda b, h, i: te.sum(raised[b, h, i, s], axis=s))
weights = te.compute(square, lambda b, h, i, j: (raised[b, h, i, j] / total[b, h, i]).astype("float16"))
y = te.compute(q.shape, lambda b, h, i, j: te.sum(weights[b, h, i, t] * v[b, h, t, j], axis=t), name="y")
