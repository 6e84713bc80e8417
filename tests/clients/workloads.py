"""Times two PyTorch workloads on allfold and on NCCL, and checks their results. docs/performance.md has the method.

ci/with-mps python3 tests/clients/workloads.py ALLFOLD_LIBRARY NCCL_LIBRARY PROCESSES...
"""

import datetime
import json
import math
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from launching import run_all
from torch import nn
from torch.nn.parallel import DistributedDataParallel

TIMEOUT = datetime.timedelta(seconds=60)


def meet():
    """Waits for the other ranks, with nothing on the GPU."""
    torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))


class Turns:
    """The jobs of the two libraries use the GPU in turn, so that a slow spell of the host hits both."""

    def __init__(self, folder, job):
        self.store, self.number = dist.FileStore(f"{folder}/turns"), job

    def take(self):
        if self.number > 0:
            self.store.wait([str(self.number)], TIMEOUT)
        meet()

    def give(self):
        meet()
        self.store.set(str(self.number + 1), "given")
        self.number += 2


def milliseconds(turns, work, times):
    def round_time():
        turns.give()
        turns.take()
        start = time.perf_counter()
        for _ in range(times):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000 / times

    return statistics.median([round_time() for _ in range(12)][1:])


class Gpt2(nn.Module):
    """The shapes of the model with 124 million parameters."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50304, 768), nn.Embedding(1024, 768)
        layer = nn.TransformerEncoderLayer(768, 12, 3072, 0, "gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 12, nn.LayerNorm(768), enable_nested_tensor=False)
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        states = self.layers(self.words(tokens) + self.places.weight[: tokens.shape[1]], mask, is_causal=True)
        return states @ self.words.weight.T


def training(turns, rank):
    """Returns the time of a step, and the loss at the third."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    tokens = torch.randint(50257, (1, 1025), generator=torch.Generator().manual_seed(rank)).cuda()

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    # On a shared GPU, the first use of a kernel must not meet a peer that already waits in a collective.
    step().item()
    meet()
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer.param_groups[0]["lr"] = 1e-4
    losses = [step().item() for _ in range(3)]
    return milliseconds(turns, step, 4), losses[-1]


def decoding(turns, rank, ranks):
    """Returns the time of a token for each of 8 sequences. Each of 48 blocks ends in an all-reduce."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        ups, downs = (torch.randn(2, 48, 4096, 2048) / 64).bfloat16()
        start = torch.randn(8, 2048).bfloat16()

    def token(parts, part, reduce):
        states = start
        for up, down in zip(ups, downs, strict=True):
            change = nn.functional.silu(states @ up.chunk(parts)[part].T) @ down.chunk(parts)[part]
            reduce(change)
            states = nn.functional.rms_norm(states + change, [2048])
        return states

    expected, graph = token(1, 0, lambda _: None), torch.cuda.CUDAGraph()
    token(ranks, rank, lambda _: None)
    meet()
    token(ranks, rank, dist.all_reduce)
    with torch.cuda.graph(graph):
        result = token(ranks, rank, dist.all_reduce)
    taken = milliseconds(turns, graph.replay, 20)
    assert (result - expected).float().norm() < 0.05 * expected.float().norm(), "the token is wrong"
    return taken


def run_rank(folder, job, ranks, rank):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(
        "cpu:gloo,cuda:nccl",
        init_method=f"file://{folder}/store{job}",
        rank=rank,
        world_size=ranks,
        timeout=TIMEOUT,
    )
    turns = Turns(folder, job)
    turns.take()
    results = [*training(turns, rank), decoding(turns, rank, ranks)]
    turns.give()
    if rank == 0:
        Path(folder, f"results{job}").write_text(json.dumps(results))
    dist.destroy_process_group()


def launch(folder, job, library, ranks):
    variables = {
        "LD_PRELOAD": str(Path(library).resolve()),
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if ranks > torch.cuda.device_count():
        # The ranks that wait must leave room for the kernels of the one that they wait for.
        variables |= {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": str(64 // ranks)}
    command = [sys.executable, __file__, "--rank", folder, str(job), str(ranks)]
    run_all([[*command, str(rank)] for rank in range(ranks)], variables)
    return json.loads(Path(folder, f"results{job}").read_text())


def compare(libraries, ranks):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(libraries)) as pool:
        jobs = [pool.submit(launch, folder, job, library, ranks) for job, library in enumerate(libraries)]
        steps, losses, tokens = zip(*(job.result() for job in jobs), strict=True)
    assert math.isclose(*losses, rel_tol=0.01), f"the losses differ: {losses}"
    for name, (own, other) in [("DDP step", steps), ("decoded token", tokens)]:
        print(f"{ranks} processes, {name}: {own:.2f} ms on allfold, {other:.2f} on NCCL ({other / own:.2f})")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank", folder, *numbers]:
            run_rank(folder, *map(int, numbers))
        case [allfold, nccl, *counts] if counts:
            for count in counts:
                compare([allfold, nccl], int(count))
        case _:
            sys.exit(__doc__)
