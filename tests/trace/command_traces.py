"""A made-up GPU trace whose figures are round, for tests of what the commands print."""

import json

ADD = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, "
    "at::detail::Array<char*, 3> >(int, at::native::CUDAFunctor_add<float>, "
    "at::detail::Array<char*, 3>)"
)
HOSTILE = "[red]</script><img src=x onerror=\"document.title='run'\">\x1b[2J\u202e{{ 7*7 }}"


def write_trace(path, load_us=6000, gemm_us=2000, rank=0, steps=(3, 4, 5), kernel="gemm"):
    """Each step loads data, then launches `kernel` and an add of 900 µs, and waits for both."""
    events, now = [], 1_000_000

    def add(category, name, start, length, **args):
        on_gpu = category == "kernel"
        where = {"pid": 0, "tid": 7} if on_gpu else {"pid": 99, "tid": 99}
        args |= {"device": 0, "stream": 7} if on_gpu else {}
        event = {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length}
        events.append(event | where | {"args": args})

    def launch(operator, name, at, start, length):
        shapes = {"Input Dims": [[1000, 1000], [1000, 1000]], "Input type": ["float", "float"]}
        add("cpu_op", operator, at, 30, **shapes)
        add("cuda_runtime", "cudaLaunchKernel", at + 10, 10, correlation=at)
        add("kernel", name, start, length, correlation=at)

    for number in steps:
        length = load_us + gemm_us + 1000
        add("user_annotation", f"ProfilerStep#{number}", now, length)
        loader = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
        add("user_annotation", loader, now, load_us)
        ready = now + load_us
        launch("aten::mm", kernel, ready + 10, ready + 50, gemm_us)
        launch("aten::add", ADD, ready + 60, ready + 50 + gemm_us, 900)
        now += length
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"distributedInfo": {"rank": rank}, "traceEvents": events}))
    return path
