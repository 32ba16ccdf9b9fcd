"""Peak anonymous host memory and time from `from_pretrained` until the shards are ready, beside stock Trainer.

    python benchmarks/loading.py --gigabytes 1 --ranks 2 4

Linux only. The model is a random Llama stored in fp16, as Llama 2 is. Exits with 1 if our bound does not hold.
"""

import argparse
import multiprocessing
import os
import re
import socket
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

import optimum_gaudi

MIB = 2**20
# name: (dtype to load, bf16=True, bytes per weight in the shards)
CASES = {"as stored": ("float16", False, 2), "to bf16": ("bfloat16", False, 2), "fp32 masters": ("bfloat16", True, 4)}

# The probes run the loaded model. That takes device memory, which CPU ranks could not tell from the host's.
WITHOUT_PROBES = {"skip_padding": False, "chunked_loss": False, "balance_steps": False}


class StockOnCpu(hf.Trainer):
    """Stock FSDP2 as it runs on an accelerator. On CPU ranks accelerate would fall back to DDP."""

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        settings = super()._build_accelerator_args(**kwargs)
        state = AcceleratorState(settings["mixed_precision"], True, settings["dynamo_plugin"], _from_accelerator=True)
        state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        state.fsdp_plugin = settings["fsdp_plugin"]
        if state.mixed_precision != "no":
            state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
        return settings


def save_model(folder: str, gigabytes: float) -> tuple[int, int]:
    """Returns the number of weights, and that of the largest tensor."""
    width = 1536 if gigabytes < 3 else 2560
    layers = round((gigabytes * 2**29 - 32000 * width) / (13 * width**2))
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=True)).half()
    model.to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.data.copy_(torch.randn(weight.shape[-1]) * 0.02)
    model.save_pretrained(folder, max_shard_size="2GB")
    return model.num_parameters(), 32000 * width


def load(pipe: Any, environment: dict[str, str], folder: str, route: str, case: str) -> None:
    os.environ.update(environment)
    hf.utils.logging.disable_progress_bar()
    (dtype, bf16, _), stock = CASES[case], route == "stock"
    os.environ["ACCELERATE_USE_FSDP"] = str(stock).lower()
    arguments = hf.TrainingArguments if stock else partial(optimum_gaudi.GaudiTrainingArguments, **WITHOUT_PROBES)
    args = arguments(folder, use_cpu=True, bf16=bf16, fsdp=True, fsdp_config={"cpu_ram_efficient_loading": True})
    pipe.send("idle")
    pipe.recv()
    if route == "ours":
        model = optimum_gaudi.from_pretrained(hf.AutoModelForCausalLM, folder, dtype=dtype)
    else:
        model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    trainer = (StockOnCpu if stock else optimum_gaudi.GaudiTrainer)(model, args)
    trainer._prepare_for_training(1, None, None)
    held = sum(weight.to_local().numel() for weight in trainer.model.parameters())
    pipe.send(held)
    pipe.recv()


def anonymous(pid: int | None) -> int:
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0  # a process that has ended has none


def measure(context: Any, ranks: int, *job: str) -> tuple[list[int], float]:
    """Each rank's peak above its idle size, sampled from outside every 2 ms, and the seconds."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    pipes = [context.Pipe() for _ in range(ranks)]
    processes = [
        context.Process(target=load, args=(theirs, shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, *job))
        for rank, (_, theirs) in enumerate(pipes)
    ]
    try:
        for process in processes:
            process.start()
        if not all(ours.poll(300) and ours.recv() for ours, _ in pipes):
            raise RuntimeError("the ranks did not start")
        peaks = idle = [anonymous(process.pid) for process in processes]
        start = time.perf_counter()
        for ours, _ in pipes:
            ours.send("go")
        while not all(ours.poll() for ours, _ in pipes):
            if not all(process.is_alive() for process in processes):
                raise RuntimeError(f"a rank failed in {job[1:]}")
            peaks = [max(peak, anonymous(process.pid)) for peak, process in zip(peaks, processes, strict=True)]
            time.sleep(0.002)
        return [peak - base for peak, base in zip(peaks, idle, strict=True)], time.perf_counter() - start
    finally:
        for process in processes:
            process.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["optimum_gaudi.trainer", "transformers.models.llama.modeling_llama"])
    held = True
    with tempfile.TemporaryDirectory() as folder:
        weights, largest = save_model(folder, options.gigabytes)
        print(f"{weights * 2 / MIB:.0f} MiB of weights. Cells: MiB on rank 0 / most on another rank, seconds.\n")
        print(
            "| Ranks | Case | Bound | Stock | Ours | Ours after a plain `from_pretrained` |\n|---|---|---|---|---|---|"
        )
        for ranks in options.ranks:
            for case in options.cases:
                bound = (weights / ranks + 2 * largest) * CASES[case][2] + 100 * MIB
                cells = []
                for route in ("stock", "ours", "plain")[: 3 if case == "as stored" else 2]:
                    (first, *others), seconds = measure(context, ranks, folder, route, case)
                    cells.append(f"{first / MIB:.0f} / {max(others) / MIB:.0f}, {seconds:.1f} s")
                    held &= route == "stock" or max(first, *others) <= bound
                print(f"| {ranks} | {case} | {bound / MIB:.0f} | {' | '.join([*cells, ''][:3])} |", flush=True)
    return 0 if held else 1


if __name__ == "__main__":
    raise SystemExit(main())
