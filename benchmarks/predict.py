"""`uvit evaluate` and `uvit predict` against a plain batched loop: CPU seconds on one thread, and peak memory.

Each measurement is a process of its own, and they take turns. The imports are timed apart.
"""

import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import torch
import tyro
from torchvision import datasets, transforms

import uvit
from uvit.cli.inference import evaluate, predict
from uvit.data.catalogue import evaluation_set


def plain(weights: str, folder: Path) -> None:
    """What one would write by hand: ImageFolder, a DataLoader and a softmax."""
    model = uvit.load_model(weights)
    config = model.pretrained_cfg
    side = config["input_size"][-1]
    steps = transforms.Resize(side), transforms.CenterCrop(side), transforms.ToTensor()
    images = datasets.ImageFolder(
        folder, transforms.Compose([*steps, transforms.Normalize(config["mean"], config["std"])])
    )
    with torch.inference_mode():
        for inputs, _ in torch.utils.data.DataLoader(images, batch_size=64):
            for probability, label in zip(*model(inputs).softmax(1).max(1), strict=True):
                print(config["label_names"][label], float(probability))


LOOPS = {
    "plain loop": plain,
    "evaluate": lambda weights, folder: evaluate(weights, str(folder), whole=True),
    "predict": lambda weights, folder: predict(weights, (folder,)),
}


def measure(loop: str, weights: str, folder: str) -> None:
    torch.set_num_threads(1)
    imports = time.process_time()
    with redirect_stdout(io.StringIO()):
        LOOPS[loop](weights, Path(folder))
    # Linux only. getrusage would give the peak of the process that started this one.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    print(json.dumps([time.process_time() - imports, imports, peak]))


def main(data_dir: Path, dataset: str = "cifar10", weights: str = "uvit-cifar10", rounds: int = 3) -> None:
    """Writes 10 and 10,000 of a data set's evaluation images as PNG class folders, and times each loop on both."""
    split, classes = evaluation_set(dataset, data_dir)
    counts = 10, min(10_000, len(split))
    results: dict[tuple[int, str], list[list[float]]] = {key: [] for key in product(counts, LOOPS)}
    with tempfile.TemporaryDirectory() as scratch:
        for count in counts:
            for index in range(0, len(split), len(split) // count)[:count]:
                (folder := Path(scratch, str(count), classes[split.labels[index]])).mkdir(parents=True, exist_ok=True)
                transforms.functional.to_pil_image(split.image(index)).save(folder / f"{index}.png")
        for _, (count, loop) in product(range(rounds), results):
            command = [sys.executable, __file__, "--measure", loop, weights, f"{scratch}/{count}"]
            results[count, loop].append(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
    print("| Images | Loop | CPU seconds (range) | Times the plain loop | Imports (s) | Peak memory (MiB) |")
    print("| --- " * 6 + "|")
    for (count, loop), measured in results.items():
        seconds, imports, peak = map(statistics.median, zip(*measured, strict=True))
        ratio = seconds / statistics.median(each[0] for each in results[count, "plain loop"])
        spread = f"{min(measured)[0]:.2f} to {max(measured)[0]:.2f}"
        print(f"| {count:,} | {loop} | {seconds:.2f} ({spread}) | {ratio:.2f} | {imports:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else tyro.cli(main)
