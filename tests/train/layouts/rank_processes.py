"""Runs a function on real gloo ranks, forked from a server that has already imported torch."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait

PRELOADED = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2", "mixtral")),
    "steplab.train.trainer",
]


def on_ranks(count, function, *args, **keys):
    """Each rank's result of `function(*args, **keys)`. Raises the first error of any rank."""
    context = multiprocessing.get_context("forkserver")
    multiprocessing.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"WORLD_SIZE": str(count), "STEPLAB_RENDEZVOUS": f"file://{folder}/file"}
        pipes = [context.Pipe() for _ in range(count)]
        ranks = [
            context.Process(target=_rank, args=(env, rank, theirs, function, args, keys))
            for rank, (_, theirs) in enumerate(pipes)
        ]
        try:
            for process, (_, theirs) in zip(ranks, pipes, strict=True):
                process.start()
                theirs.close()
            return _results([ours for ours, _ in pipes])
        finally:
            for process in filter(lambda each: each.pid, ranks):
                process.kill()
                process.join()


def _results(pipes):
    results = {}
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        ready = wait(waiting, timeout=float(os.environ.get("STEPLAB_TEST_TIMEOUT", 600)))
        assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hung"
        error, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
        if error:
            raise error
    return [results[pipe] for pipe in pipes]


def _rank(env, rank, pipe, function, args, keys):
    os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(rank))
    import torch

    gc.freeze()  # or each collection would scan the preloaded libraries
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    try:
        answer = None, function(*args, **keys)
    except Exception as error:
        error.add_note(f"on rank {rank}:\n{traceback.format_exc()}")
        answer = _portable(error), None
    pipe.send_bytes(pickle.dumps(answer))
    pipe.poll(None)  # until it is killed: a rank that left would make the others' collectives fail


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError("\n".join(traceback.format_exception(error)))
