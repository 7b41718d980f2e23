"""The layouts: how a step is spread over ranks. Each is one file, on the axes of `mesh.py`.

| Key | File |
|---|---|
| `dp` with `shard` none | `data_parallel.py` |
| `shard` zero1 | `zero1.py` |
| `shard` zero2, fsdp, hsdp | `fsdp.py` |
| `tp` | `tensor.py` |
| `cp` | `context.py` |
| `ep` | `expert.py` |

`replicas.py` is the interface of the layouts that split the batch, and `layout.py` that of those
that split the model or a sample. Pipelines have a package of their own.
"""
