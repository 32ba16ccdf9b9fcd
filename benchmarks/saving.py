"""How long a checkpoint holds training up, and the host memory that `async_save` takes, beside stock Trainer.

    python benchmarks/saving.py

Linux only. Two CPU ranks save a random Llama and its AdamW state, several times for each layout and route.
Exits with 1 if a ratio is over its limit.
"""

import argparse
import multiprocessing
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers as hf
from loading import MIB, StockOnCpu, anonymous

import optimum_gaudi

ZERO = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto", "zero_optimization": {"stage": 2}}
LAYOUTS = {"DDP": {}, "FSDP2": {"fsdp": True}, "ZeRO-2": {"deepspeed": ZERO}}
LIMITS = {"blocking": 1.1, "async": 0.25, "memory": 1.0}


class Timed:
    """Saves after each step, and times what the loop does between two steps."""

    def training_step(self, *positional, **keywords):
        """The first step fills the optimizer. In the others the host idles, as it does while its cards work."""
        if self.state.global_step == 0:
            return super().training_step(*positional, **keywords)
        time.sleep(self.idle_seconds * getattr(self.args, "async_save", False))
        self.saving = False
        return torch.zeros(())

    def _maybe_log_save_evaluate(self, *positional, **keywords):
        self.control.should_save &= self.state.global_step > 1
        if not self.control.should_save:
            return super()._maybe_log_save_evaluate(*positional, **keywords)
        if not self.stalls:
            self.before_saving = anonymous(os.getpid())
        if self.args.should_save:
            self.make_room()
        torch.distributed.barrier()
        self.saving, start = True, time.perf_counter()
        super()._maybe_log_save_evaluate(*positional, **keywords)
        torch.distributed.barrier()  # the slowest rank counts
        self.stalls.append(time.perf_counter() - start)

    def make_room(self):
        """So that no save pays for the one before it."""
        for old in Path(self.args.output_dir).glob("checkpoint-*"):
            self.size = sum(path.stat().st_size for path in old.rglob("*"))
            shutil.rmtree(old)
        os.sync()
        # A virtual machine may have handed its free pages back, and getting them again takes longer than a save.
        subprocess.run([sys.executable, "-c", "b'1' * (3 << 30)"], check=True)

    def watch_memory(self):
        while True:
            if self.saving:
                self.peak = max(self.peak, anonymous(os.getpid()))
            time.sleep(0.002)


def train(results, environment, folder, layout, route, options):
    os.environ.update(environment | {"ACCELERATE_USE_FSDP": str(route == "stock" and layout == "FSDP2").lower()})
    hf.utils.logging.disable_progress_bar()
    settings = {"use_cpu": True, "per_device_train_batch_size": 1, "disable_tqdm": True, **LAYOUTS[layout]}
    settings |= {"save_steps": 1, "max_steps": 1 + options.saves}
    if route == "stock" and layout != "ZeRO-2":
        args, base = hf.TrainingArguments(f"{folder}/out", **settings), StockOnCpu if layout == "FSDP2" else hf.Trainer
    else:  # stock's arguments cannot start DeepSpeed on CPU ranks
        args = optimum_gaudi.GaudiTrainingArguments(f"{folder}/out", async_save=route == "async", **settings)
        base = hf.Trainer if route == "stock" else optimum_gaudi.GaudiTrainer
    model = hf.AutoModelForCausalLM.from_pretrained(f"{folder}/model")
    weights = model.num_parameters()
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(4))] * 1000
    trainer = type("TimedTrainer", (Timed, base), {})(model, args, train_dataset=rows)
    trainer.remove_callback(hf.PrinterCallback)
    vars(trainer).update(stalls=[], saving=False, peak=0, before_saving=0, size=0, idle_seconds=options.idle)
    threading.Thread(target=trainer.watch_memory, daemon=True).start()
    trainer.train()
    # In fp32: the weights and AdamW's two moments. ZeRO-2 keeps whole weights beside its share of a second copy.
    own_state = weights * {"DDP": 12, "FSDP2": 6, "ZeRO-2": 10}[layout]
    results.put((args.process_index, trainer.stalls, (trainer.peak - trainer.before_saving) / own_state, trainer.size))
    torch.distributed.barrier()


def measure(context, folder, *job):
    """Rank 0's stalls, the most extra memory on a rank as a share of its own state, and a checkpoint's bytes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    results = context.Queue()
    environments = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    processes = [context.Process(target=train, args=(results, each, folder, *job)) for each in environments]
    try:
        for process in processes:
            process.start()
        first, second = sorted(results.get(timeout=600) for _ in processes)
    finally:
        for process in processes:
            process.kill()
        shutil.rmtree(f"{folder}/out", ignore_errors=True)
    return first[1], max(first[2], second[2]), first[3]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=7, help="each adds 156 MiB to a checkpoint")
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--idle", type=float, default=4, help="seconds of a step, in which `async_save` can write")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    options = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["optimum_gaudi.trainer", "transformers.models.llama.modeling_llama"])
    sizes = {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": options.layers}
    held = True
    with tempfile.TemporaryDirectory() as folder:
        hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=True)).save_pretrained(f"{folder}/model")
        print("| Layout | Checkpoint | Stock | Blocking | Over stock | `async_save` | Over blocking | First | Memory |")
        print("|---" * 9 + "|")
        for layout in options.layouts:
            runs = {route: measure(context, folder, layout, route, options) for route in ("stock", "blocking", "async")}
            stock, blocking, stall = (statistics.median(stalls) for stalls, _, _ in runs.values())
            stalls, memory, size = runs["async"]
            ratios = {"blocking": blocking / stock, "async": stall / blocking, "memory": memory}
            held &= all(round(ratios[name], 2) <= limit for name, limit in LIMITS.items())
            print(
                f"| {layout} | {size / MIB:.0f} MiB | {stock:.2f} s | {blocking:.2f} s | {ratios['blocking']:.2f} "
                f"| {stall:.2f} s | {ratios['async']:.2f} | {stalls[0]:.2f} s | {memory:.2f} |",
                flush=True,
            )
    return 0 if held else 1


if __name__ == "__main__":
    raise SystemExit(main())
