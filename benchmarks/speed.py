"""Time this library and two baselines in turn, each in processes of its own. Run it while nothing else runs."""

import multiprocessing
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Literal

import baseline
import expert
import laptop
import numpy as np
import psutil
import timm
import torch
import tyro

from uvit.data.catalogue import open_data
from uvit.data.feed import Feed
from uvit.data.photo_augment import PHOTO_DRAWS
from uvit.data.randomness import uniforms
from uvit.data.splits import Data, FileSplit
from uvit.models.registry import UVIT_SHAPES, VIT_SHAPES
from uvit.models.spec import ModelSpec, count_macs
from uvit.runs.job import Job
from uvit.runs.train import prepare
from uvit.system.resources import available_cores
from uvit.training.cpu import onednn_linear
from uvit.training.fast_model import WithKernels
from uvit.training.machine import Machine, Runtime
from uvit.training.recipes import RECIPES

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CORES = available_cores()
ON_GPU = DEVICE.type == "cuda"
STEPS = 390 if ON_GPU else 32  # one whole chunk of augmentation
PHOTO_BATCH = 16
SMALL_GFLOP = 6 * count_macs(ModelSpec("uvit", *UVIT_SHAPES["small"], 224, 16), 1000) / 1e9
# Each of these functions sets itself up, and returns the work to time; the work returns how many images it took.
Work = Callable[[], int]


def toy_job(arch: str) -> Job:
    return Job(kind="train", model=ModelSpec(arch, 6, 4, 128, 32, 4, pre_logits=True), recipe=RECIPES["toy"])


def arrays(data_dir: Path) -> baseline.Arrays:
    split = open_data("cifar10", data_dir).train
    pixels = np.stack([split.image(index).permute(1, 2, 0).numpy().copy() for index in range(len(split))])
    return baseline.Arrays(pixels, split.labels.tolist())


def our_training(threads: int, data_dir: Path, arch: str, compiled: bool = False) -> Work:
    machine = Machine(Runtime(threads=threads, compile=compiled))
    trainer = prepare(toy_job(arch), open_data("cifar10", data_dir), machine)
    epochs = count(0, trainer.steps_per_epoch)
    return lambda: 128 * len(list(trainer.steps(first := next(epochs), first + STEPS)))


def expert_training(threads: int, data_dir: Path, archs: tuple[str, ...]) -> Work:
    batches = expert.batches(arrays(data_dir), DEVICE, STEPS)
    trainings = [expert.Training(arch, DEVICE) for arch in archs]

    def work() -> int:
        for training in trainings:
            for _ in range(STEPS):
                training.step(*next(batches))
        return 128 * STEPS * len(trainings)

    return work


def plain_training(threads: int, data_dir: Path, archs: tuple[str, ...], workers: int) -> Work:
    batches = baseline.batches(arrays(data_dir), workers, pin=ON_GPU)
    models = [baseline.toy_model(arch).to(DEVICE) for arch in archs]
    optimizers = [torch.optim.AdamW(model.parameters(), 5e-4, weight_decay=1e-3) for model in models]

    def work() -> int:
        for model, optimizer in zip(models, optimizers, strict=True):
            for _ in range(STEPS // len(models)):
                baseline.step(model, optimizer, *(part.to(DEVICE) for part in next(batches)))
        return 128 * STEPS

    return work


def our_augmentation(threads: int, data_dir: Path) -> Work:
    feed, epochs = Feed(open_data("cifar10", data_dir), RECIPES["toy"].augmentation, 32, None, DEVICE), count()
    parts = list(np.arange(390 * 128).reshape(-1, 128))
    return lambda: sum(len(images) for images, _ in feed.training(0, next(epochs), 128, parts))


def plain_augmentation(threads: int, data_dir: Path) -> Work:
    batches = baseline.batches(arrays(data_dir), workers=0)
    return lambda: sum(len(next(batches)[0]) for _ in range(STEPS))


def our_photos(threads: int, files: list[Path], worker_only: bool) -> Work:
    split = FileSplit(files[0].parents[1], [(file.parent.name, file.name, 0) for file in files])
    data, epochs = Data(["any"], split, split), count()
    feed = Feed(data, RECIPES["large"].augmentation, 224, ([0.5] * 3, [0.2] * 3), torch.device("cpu"))
    parts = list(np.arange(len(files)).reshape(-1, 20))
    if worker_only:
        items = [("train", part, uniforms(epoch, part, count=PHOTO_DRAWS)) for epoch in range(5) for part in parts]
        return lambda: sum(len(feed.loader.dataset[item][0]) for item in items)
    return lambda: sum(len(images) for _ in range(5) for images, _ in feed.training(0, next(epochs), 20, parts))


def plain_photos(threads: int, files: list[Path]) -> Work:
    starts = list(range(0, len(files), 20)) * 5
    return lambda: sum(len(baseline.photo_batch(files[start : start + 20])) for start in starts)


def our_photo_training(threads: int, files: list[Path], arch: str) -> Work:
    """The paper's large recipe at the Small scale, from JPEG files to the optimiser."""
    split = FileSplit(files[0].parents[1], [(file.parent.name, file.name, 0) for file in files] * 1000)
    shape = (VIT_SHAPES if arch == "vit" else UVIT_SHAPES)["small"]
    batch, steps = (256, 75) if ON_GPU else (PHOTO_BATCH, 2)
    job = Job(kind="train", model=ModelSpec(arch, *shape, 224, 16), recipe=RECIPES["large"].with_batch_size(batch))
    machine = Machine(Runtime(threads=threads, compile=ON_GPU))
    trainer = prepare(job, Data(list(map(str, range(1000))), split, split), machine)
    epochs = count(0, trainer.steps_per_epoch)
    return lambda: batch * len(list(trainer.steps(first := next(epochs), first + steps)))


def small_step(threads: int, name: str, onednn: bool = False) -> Work:
    model = timm.create_model(name).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    images, labels = torch.randn(PHOTO_BATCH, 3, 224, 224).to(DEVICE), torch.arange(PHOTO_BATCH).to(DEVICE)
    forward = WithKernels(model, {torch.nn.functional.linear: onednn_linear}) if onednn else model

    def work() -> int:
        for _ in range(2):
            baseline.step(forward, optimizer, images, labels)
        return 2 * PHOTO_BATCH

    return work


def matrix_products(threads: int, onednn: bool) -> Work:
    """Counts GFLOP in place of images."""
    matrix = torch.randn(2500, 2500, device=DEVICE)
    product = onednn_linear if onednn else torch.nn.functional.linear
    return lambda: round(len([product(matrix, matrix).shape for _ in range(2000 if ON_GPU else 4)]) * 2 * 2500**3 / 1e9)


@cache
def _prepared(setup: Callable[..., Work], threads: int, arguments: tuple) -> Work:
    torch.set_num_threads(threads)
    if ON_GPU:
        torch.set_float32_matmul_precision("high")  # the baseline gets TF32 too
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    return setup(threads, *arguments)


def _perform(setup: Callable[..., Work], threads: int, *arguments: Any) -> tuple[int, float]:
    images = _prepared(setup, threads, arguments)()
    if ON_GPU:
        torch.cuda.synchronize()
    return images, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def race(contenders: dict[str, list[tuple]], repeats: int) -> dict[str, tuple[list[float], float]]:
    """Each contender's rates and peak GB a process. Its tasks run side by side, after one round to warm up."""
    outcomes: dict[str, tuple[list[float], float]] = dict.fromkeys(contenders, ([], 0.0))
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {
            name: [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in tasks]
            for name, tasks in contenders.items()
        }

        def submit(name: str) -> list[Future]:
            return [pool.submit(_perform, *task) for pool, task in zip(pools[name], contenders[name], strict=True)]

        for warming in [future for name in contenders for future in submit(name)]:
            warming.result()
        for _ in range(repeats):
            for name in contenders:
                time.sleep(0.5)  # the last contender's loader finishes prefetching
                start = time.perf_counter()
                images, peaks = zip(*(future.result() for future in submit(name)), strict=True)
                rate = sum(images) / (time.perf_counter() - start)
                outcomes[name] = [*outcomes[name][0], rate], max(peaks)
    return outcomes


def show(title: str, contenders: dict[str, list[tuple]], repeats: int, gflop: float = 0, ceiling: float = 1) -> None:
    """Ratios are to the fastest contender whose name starts with "baseline", and to the expert's loop if it races."""
    outcomes = race(contenders, repeats)
    medians = {name: statistics.median(rates) for name, (rates, _) in outcomes.items()}
    best = max(rate for name, rate in medians.items() if name.startswith("baseline"))
    experts = [rate for name, rate in medians.items() if name.startswith("expert")]
    print(f"\n{title}")
    for name, (rates, peak) in outcomes.items():
        rate = medians[name]
        work = f"  {rate * gflop:5.0f} GFLOP/s, {rate * gflop / ceiling:.0%} of matmul" if gflop else ""
        spread = f"{min(rates):,.1f} to {max(rates):,.1f}"
        ratios = f"{rate / best:5.2f}× baseline" + (f"  {rate / max(experts):5.2f}× expert" if experts else "")
        print(f"  {name:34}{rate:9,.1f} images/s ({spread})  {ratios}  {peak:.2f} GB{work}", flush=True)


def fastest_multiplication(repeats: int) -> float:
    """In GFLOP/s, on all cores."""
    libraries = ["torch's default"] if ON_GPU else ["torch's default", "oneDNN"]
    outcomes = race({name: [(matrix_products, CORES, name == "oneDNN")] for name in libraries}, repeats)
    for name, (rates, _) in outcomes.items():
        spread = f"{min(rates):.0f} to {max(rates):.0f}"
        print(f"fp32 matrix multiplication, {name}: {statistics.median(rates):.0f} GFLOP/s ({spread})", flush=True)
    return max(statistics.median(rates) for rates, _ in outcomes.values())


def memory_over_epochs(data_dir: Path, epochs: int = 3) -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"-m uvit.pretrain --dataset cifar10 --recipe toy --epochs {epochs}".split()
        run = subprocess.Popen(
            [sys.executable, *flags, "--data-dir", data_dir, "--results-dir", folder], stdout=subprocess.DEVNULL
        )
        process, samples = psutil.Process(run.pid), []
        while run.poll() is None:
            samples.append(process.memory_info().rss / 1e9)
            time.sleep(0.2)
    if run.returncode:
        sys.exit("The toy run failed")
    peaks = ", ".join(f"{part.max():.2f}" for part in np.array_split(samples, epochs))
    print(f"\nPeak GB of a CIFAR-10 toy run of {epochs} epochs, in each of as many equal spans of time: {peaks}")


Part = Literal["laptop", "train", "augment", "photos", "imagenet", "step", "memory"]


def main(
    data_dir: Path,
    parts: tuple[Part, ...] = ("train", "augment", "photos", "step", "memory"),
    repeats: int = 5,
    other: Path | None = None,
) -> None:
    """Args:
    data_dir: Holds cifar10, cifar100 and imagenet_sample.tar, an archive of ImageNet JPEGs in class folders.
    other: Another checkout, whose epochs take turns with ours in the part `laptop`.
    """
    hardware = Machine(Runtime()).hardware
    print(f"{hardware}, {CORES} cores, torch {torch.__version__}; medians of {repeats}, with range")
    if "laptop" in parts:
        laptop.show(data_dir, other, repeats)
    ceiling = fastest_multiplication(repeats) if {"train", "imagenet", "step"} & set(parts) else 1
    if "train" in parts:
        pair, half = ("xvit", "uvit"), max(1, CORES // 2)
        contenders: dict[str, list[tuple]]
        if ON_GPU:  # the cores are for the baseline's loader
            contenders = {
                f"baseline, {CORES - 1} workers": [(plain_training, 1, data_dir, pair, CORES - 1)],
                "expert": [(expert_training, 1, data_dir, pair)],
                "ours, one model": [(our_training, 1, data_dir, "uvit")],
                "ours, one model, compiled": [(our_training, 1, data_dir, "uvit", True)],
                "ours, side by side, compiled": [(our_training, 1, data_dir, arch, True) for arch in pair],
            }
        else:
            contenders = {
                f"baseline, {half} workers": [(plain_training, CORES, data_dir, pair, half)],
                "the plain loop, side by side": [(plain_training, half, data_dir, (arch,), 0) for arch in pair],
                "expert, side by side": [(expert_training, half, data_dir, (arch,)) for arch in pair],
                "ours, side by side": [(our_training, half, data_dir, arch) for arch in pair],
                "ours, side by side, compiled": [(our_training, half, data_dir, arch, True) for arch in pair],
            }
        gflop = 6 * count_macs(toy_job("uvit").model, 10) / 1e9
        show("Training xViT and uViT (6, 4, 128) on CIFAR-10", contenders, repeats, gflop, ceiling)
    if "augment" in parts:
        contenders = {"baseline": [(plain_augmentation, 1, data_dir)], "ours": [(our_augmentation, 1, data_dir)]}
        show("Toy augmentation, one core", contenders, repeats)
    with tempfile.TemporaryDirectory() as folder:
        if {"photos", "imagenet"} & set(parts):
            shutil.unpack_archive(data_dir / "imagenet_sample.tar", folder, filter="data")
        files = tuple(sorted(Path(folder).rglob("*.JPEG")))
        if "photos" in parts:
            contenders = {
                "baseline's worker": [(plain_photos, 1, files)],
                "our worker": [(our_photos, 1, files, True)],
                "ours, with the device's part": [(our_photos, 1, files, False)],
            }
            show("The 224 px pipeline, one core", contenders, repeats)
        if "imagenet" in parts:
            names = {"baseline: our ViT-S": "vit", "our uViT-S": "uvit"}
            threads = 1 if ON_GPU else CORES
            contenders = {label: [(our_photo_training, threads, files, arch)] for label, arch in names.items()}
            show("Training at 224 px, from JPEG files", contenders, repeats, SMALL_GFLOP, ceiling)
    if "step" in parts:
        names = {"baseline: timm's ViT-S": "vit_small_patch16_224", "uViT-S": "uvit_small_patch16_224"}
        contenders = {label: [(small_step, CORES, name)] for label, name in names.items()}
        if not ON_GPU:
            contenders["uViT-S through oneDNN"] = [(small_step, CORES, names["uViT-S"], True)]
        show(f"A training step of {PHOTO_BATCH} images at 224 px", contenders, repeats, SMALL_GFLOP, ceiling)
    if "memory" in parts:
        memory_over_epochs(data_dir)


if __name__ == "__main__":
    tyro.cli(main)
