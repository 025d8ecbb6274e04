from tvm import te

A = te.placeholder((64, 48), name="A")
B = te.placeholder((48, 32), name="B")
k = te.reduce_axis((0, 48), name="k")
C = te.compute((64, 32), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")

s = te.create_schedule(C.op)
outer, inner = s[C].split(C.op.axis[1], factor=8)
s[C].reorder(C.op.axis[0], outer, k, inner)
s[C].parallel(C.op.axis[0])
s[C].vectorize(inner)
