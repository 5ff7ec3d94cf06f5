"""How a job is run, as opposed to what it computes: devices, ranks, threads and precision."""

import os
import platform
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import Tensor

from uvit.errors import require
from uvit.training.recipes import Precision


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """Settings that are recorded, but that do not make another job."""

    precision: Precision | None = None
    """Default: accelerate's --mixed_precision, or else the recipe's."""
    micro_batch: int | None = None
    """Images in one forward pass. Gradients accumulate up to the global batch. Default: by cache or GPU memory."""
    workers: int | None = None
    """Decoding processes for each rank. Default: its cores on a GPU, none on a CPU."""
    threads: int | None = None
    """CPU threads for each rank. Default: its share of the cores; one at the demo budget."""
    compile: bool = False
    """Use torch.compile."""
    grad_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    checkpoint_seconds: float = 120
    """Time between checkpoints."""
    log_with: Literal["tensorboard", "wandb"] | None = None
    """Also log to one of accelerate's trackers."""

    def __post_init__(self) -> None:
        for name, least in (("micro_batch", 2), ("workers", 0), ("threads", 1), ("checkpoint_seconds", 0)):
            value = getattr(self, name)
            require(value is None or value >= least, f"{name} must be at least {least}, not {value}")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # `accelerate launch` sets the variable to 1 when the user has not.
    if asked.isdigit() and (int(asked) > 1 or "ACCELERATE_MIXED_PRECISION" not in os.environ):
        return max(1, int(asked))
    return max(1, available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


class Machine:
    def __init__(self, runtime: Runtime, bar: bool = True) -> None:
        self.runtime, self.bar = runtime, bar
        # Left to itself, accelerate would run several CPU ranks as unconnected copies.
        cpu = not torch.cuda.is_available() and int(os.environ.get("WORLD_SIZE", 1)) > 1
        # accelerate fixes one precision for the life of a process, and a notebook runs many recipes.
        self.accelerator = Accelerator(
            cpu=cpu,
            mixed_precision="no",
            kwargs_handlers=[InitProcessGroupKwargs("gloo" if cpu else "nccl", timeout=timedelta(hours=1))],
        )
        kind = self.accelerator.distributed_type.value
        require(kind == "NO" or kind.startswith("MULTI_"), f"Training is data-parallel only; {kind} is not supported")
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.ranks: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        self.threads = runtime.threads or _default_threads()
        default_workers = 0 if self.device.type == "cpu" else min(self.threads, 16)
        self.workers = default_workers if runtime.workers is None else runtime.workers
        torch.set_num_threads(self.threads)

    def precision(self, of_recipe: Precision) -> str:
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        precision = self.runtime.precision or (of_recipe if launched == "no" else launched)
        require(precision in ("fp32", "fp16", "bf16"), f"The precision {precision} is not fp32, fp16 or bf16")
        if precision == "fp16" and self.device.type != "cuda":
            self.say(f"fp16 has no effect on {self.device.type}: training in fp32.")
            return "fp32"
        return precision

    def micro_batch(self, model: Any) -> int:
        """As many images as fit a core's cache, or half a GPU's memory. Even, so that MixUp's pairs stay whole."""
        units = (model.patch_embed.num_patches + 1) * model.embed_dim
        if self.runtime.micro_batch:
            return self.runtime.micro_batch // 2 * 2
        if self.device.type == "cuda":
            layers = len(model.blocks) / 8 + 2 if self.runtime.grad_checkpointing else len(model.blocks)
            images = torch.cuda.get_device_properties(self.device).total_memory / 2 / (80 * units * layers)
        else:
            images = 360_000 * self.threads / units
        return max(8, 2 ** (max(1, int(images)).bit_length() - 1))

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, on the CPU."""
        return (self.accelerator.reduce(tensor.to(self.device), "sum") if self.ranks > 1 else tensor).cpu()

    def from_main(self, number: int) -> int:
        return int(self.sum(torch.tensor([int(number) if self.is_main else 0])))

    def say(self, message: str) -> None:
        if self.is_main:
            print(message, flush=True)

    def hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        return names[0] if names else f"{platform.machine()} {self.device.type}"
