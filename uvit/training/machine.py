"""How a job is run, as opposed to what it computes: devices, ranks, threads and precision."""

import math
import os
import random
import shutil
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Annotated, Any, Literal

import numpy as np
import psutil
import torch
import tyro
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import parse_flag_from_env
from threadpoolctl import threadpool_limits
from torch import Tensor

from uvit.system.errors import require, require_within
from uvit.system.resources import available_cores, sharers
from uvit.training import provenance
from uvit.training.recipes import Precision

# A thread with less than this to do in a step gains little, and on a busy machine holds the others up.
FLOPS_FOR_A_THREAD = 4e9


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """Settings that are recorded, but that do not make another job."""

    precision: Precision | None = None
    """Default: accelerate's --mixed_precision, or else the recipe's."""
    micro_batch: int | None = None
    """Examples in one forward pass. Gradients accumulate up to the global batch. Default: by cache or GPU memory."""
    workers: int | None = None
    """Decoding processes for each GPU. Default: its share of the cores; none on a CPU."""
    threads: int | None = None
    """CPU threads for each process. Default: its share of the cores, or fewer for a small model."""
    cpu: bool = False
    """Train on the CPU even if there is a GPU."""
    compile: bool = False
    """Use torch.compile."""
    grad_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    checkpoint_seconds: float | None = None
    """Time between checkpoints. Default: 120, or 50 times as long as a checkpoint takes to write."""
    max_minutes: float | None = None
    """Save and stop after this long. The same command goes on later."""
    log_with: Literal["tensorboard", "wandb"] | None = None
    """Also log to one of accelerate's trackers."""
    started: Annotated[float, tyro.conf.Suppress] = field(default_factory=time.time)

    def __post_init__(self) -> None:
        require_within("micro_batch", self.micro_batch, 2, 2**20)
        require_within("workers", self.workers, 0, 1024)
        require_within("threads", self.threads, 1, 1024)
        require_within("checkpoint_seconds", self.checkpoint_seconds, 0, 10**9)
        require_within("max_minutes", self.max_minutes, 0, 10**9)

    def is_out_of_time(self) -> bool:
        return self.max_minutes is not None and time.time() - self.started >= 60 * self.max_minutes

    def wants_cpu(self) -> bool:
        return self.cpu or parse_flag_from_env("ACCELERATE_USE_CPU")

    def require_usable_gpu(self) -> None:
        """A GPU that torch cannot use must not turn a night's job into a year's."""
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not (self.wants_cpu() or hidden or torch.cuda.is_available()) and (program := shutil.which("nvidia-smi")):
            listed = subprocess.run([program, "-L"], capture_output=True, text=True).stdout
            require(
                "GPU 0" not in listed and "mismatch" not in listed,
                f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it. Install a build of "
                "torch that suits the driver, or pass --cpu.",
            )


def _threads_asked() -> int | None:
    """The user's own OMP_NUM_THREADS. accelerate and torchrun make one up for their children when it is unset."""
    environment: Any = os.environ
    if {"ACCELERATE_MIXED_PRECISION", "TORCHELASTIC_RUN_ID"} & environment.keys():
        with suppress(psutil.Error):
            launcher = psutil.Process(os.getppid())
            if "threads_per_process" not in " ".join(launcher.cmdline()).replace("-", "_"):
                environment = launcher.environ()
    asked = environment.get("OMP_NUM_THREADS", "")
    return max(1, int(asked)) if asked.isdigit() else None


class Machine:
    def __init__(self, runtime: Runtime, bar: bool = True) -> None:
        self.runtime = runtime
        self.bar = bar
        runtime.require_usable_gpu()
        several = int(os.environ.get("WORLD_SIZE", 1)) > 1
        # Left to itself, accelerate would run CPU ranks as unconnected copies, and take a Mac's untested MPS.
        cpu = runtime.wants_cpu() or not (torch.cuda.is_available() or "ACCELERATE_TORCH_DEVICE" in os.environ)
        # The other ranks wait while the first reads a large data set for the first time.
        group = InitProcessGroupKwargs("gloo" if cpu else "nccl", timeout=timedelta(hours=3))
        # accelerate fixes one precision for the life of a process, and a notebook runs many recipes.
        self.accelerator = Accelerator(cpu=cpu, mixed_precision="no", kwargs_handlers=[group] if several else None)
        kind = self.accelerator.distributed_type.value
        require(kind == "NO" or kind.startswith("MULTI_"), f"Training is data-parallel only; {kind} is not supported")
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.ranks: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        self.hardware = provenance.hardware(self.device)
        self.cores = max(1, available_cores() // sharers())
        default_workers = 0 if self.device.type == "cpu" else min(self.cores, 32)
        self.workers = default_workers if runtime.workers is None else runtime.workers
        self.set_threads()
        self.use_tf32(True)

    def use_tf32(self, wanted: bool) -> None:
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high" if wanted else "highest")
            torch.backends.cudnn.allow_tf32 = wanted

    def set_threads(self, flops_of_a_step: float = 1e30) -> None:
        needed = max(1, math.ceil(flops_of_a_step / FLOPS_FOR_A_THREAD))
        self.threads = self.runtime.threads or _threads_asked() or min(self.cores, needed)
        torch.set_num_threads(self.threads)
        threadpool_limits(self.threads, "blas")  # numpy's, which has its own threads

    def precision(self, of_recipe: Precision) -> str:
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        precision = self.runtime.precision or (of_recipe if launched == "no" else launched)
        require(precision in ("fp32", "fp16", "bf16"), f"The precision {precision} is not fp32, fp16 or bf16")
        return "fp32" if precision == "fp16" and self.device.type != "cuda" else precision

    def micro_batch(self, model: Any, tokens: int) -> int:
        """As many examples as fit a core's cache, or half this job's GPU memory. Even, to keep MixUp's pairs whole."""
        units = tokens * getattr(model, "embed_dim", 1)
        depth = len(getattr(model, "blocks", [model]))
        if self.runtime.micro_batch:
            return self.runtime.micro_batch // 2 * 2
        if self.device.type == "cuda":
            memory = torch.cuda.get_device_properties(self.device).total_memory
            layers = depth / 8 + 2 if self.runtime.grad_checkpointing else depth
            examples = memory / int(os.environ.get("UVIT_JOBS_ON_GPU", 1)) / 2 / (80 * units * layers)
        else:
            examples = 360_000 * self.threads / units
        return min(max(8, 2 ** (max(1, int(examples)).bit_length() - 1)), 8192)

    def seed(self, seed: int) -> None:
        """Seed every generator that a block may draw from."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            getattr(torch, self.device.type).manual_seed(seed)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, on the CPU."""
        return (self.accelerator.reduce(tensor.to(self.device), "sum") if self.ranks > 1 else tensor).cpu()

    def from_main(self, number: int) -> int:
        return int(self.sum(torch.tensor([int(number) if self.is_main else 0])))

    def say(self, message: str) -> None:
        if self.is_main:
            print(message, flush=True)

    def provenance(self) -> dict[str, Any]:
        counts = {"processes": self.ranks, "threads": self.threads, "workers": self.workers}
        tf32 = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= (8, 0)
        return {**provenance.CODE, "hardware": self.hardware, **counts, "tf32": tf32}
