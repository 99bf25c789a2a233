"""Running a test's work in several processes."""

import multiprocessing
import os
import traceback
import types
from datetime import timedelta
from unittest import mock

import diffusers
import torch
import torch.distributed as dist

import radial_attn
from tests import tiny
from tests.adapters.oracle import SPARSE, assert_same, forward

ODD = {"frames": 13, "rows": 7, "columns": 11}  # 1001 tokens, which 2, 3 and 4 ranks cannot share evenly


def in_processes(ranks, work, folder):
    """Each rank's exit code, and what the failed ones raised."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "diffusers.pipelines.wan.pipeline_wan"])  # imported once for all ranks
    processes = [context.Process(target=_rank, args=(rank, ranks, work, folder), daemon=True) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(240)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes, "\n".join(file.read_text() for file in sorted(folder.glob("*.error")))


def _rank(rank, ranks, work, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=600))
    try:
        work()
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def run(ranks, work, folder):
    codes, errors = in_processes(ranks, work, folder)
    assert codes == [0] * ranks, errors


def compiled(ring_degree=1):
    model, compile = tiny.hunyuan_transformer(num_layers=2, image_condition_type="token_replace"), torch.compile
    radial_attn.apply(model, **SPARSE)
    want = forward(model, **ODD)
    radial_attn.apply(model, compile=True, **SPARSE)
    radial_attn.parallelize(model, ring_degree=ring_degree)
    with mock.patch("torch.compile", lambda function, **options: compile(function, backend="aot_eager", **options)):
        assert_same(forward(model, **ODD), want)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and not torch._dynamo.utils.counters["graph_break"]


def with_context_parallelism(model, **degrees):
    # diffusers looks for an accelerator, though nothing that it then does needs one.
    with (
        mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")),
        mock.patch("torch.accelerator.device_count", return_value=1),
        mock.patch("torch.get_device_module", return_value=types.SimpleNamespace(device_count=lambda: 1)),
    ):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(**degrees))
    return model


def one_rank_fails(ring_degree=1):
    model = tiny.wan_transformer()
    radial_attn.parallelize(model, ring_degree=ring_degree)
    if dist.get_rank() == 1:
        model.blocks[1].register_forward_pre_hook(lambda *_: 1 / 0)
    forward(model)
