"""A dense layer with a bias, in half precision."""

from tvm import te

m, n, depth = te.var("m"), te.var("n"), te.var("k")
x = te.placeholder((m, depth), name="x", dtype="float16")
w = te.placeholder((n, depth), name="w", dtype="float16")
bias = te.placeholder((n,), name="bias", dtype="float16")
k = te.reduce_axis((0, depth), name="k")
dot = te.compute((m, n), lambda i, j: te.sum(x[i, k].astype("float32") * w[j, k].astype("float32"), axis=k))
y = te.compute((m, n), lambda i, j: (dot[i, j] + bias[j].astype("float32")).astype("float16"), name="y")
