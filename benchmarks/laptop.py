"""CPU seconds for the first epochs of `laptop` runs on one thread, in turns with another checkout."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import checkouts

RUNS = {
    "small uViT": "--arch uvit --scale small",
    "base ViT": "--arch vit --scale base",
    "base uViT, Muon": "--arch uvit --scale base --optimizer muon",
}


@contextmanager
def started(checkout: Path, flags: str, data_dir: Path) -> Iterator[subprocess.Popen]:
    command = [sys.executable, Path(__file__).with_name("timed_epochs.py"), *flags.split()]
    command += ["--budget", "laptop", "--dataset", "cifar100", "--cpu", "--threads", "1"]
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w") as log:
        environment = checkouts.environment(checkout, data_dir, Path(scratch))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        run = subprocess.Popen([*command, "--results-dir", scratch], env=environment, text=True, **pipes)
        try:
            with run:
                yield run
        finally:
            if run.returncode:
                print(Path(log.name).read_text(), file=sys.stderr)


def answer(run: subprocess.Popen) -> list[str]:
    return run.stdout.readline().split() or sys.exit("error: a run ended before its epochs were timed")


def show(data_dir: Path, other: Path | None, epochs: int) -> None:
    print("\nAn epoch of a laptop run on CIFAR-100, on one thread")
    for label, flags in RUNS.items():
        with ExitStack() as stack:
            paths = checkouts.contenders(other)
            runs = {name: stack.enter_context(started(path, flags, data_dir)) for name, path in paths.items()}
            for run in runs.values():
                answer(run)
            seconds: dict[str, list[float]] = {name: [] for name in runs}
            top1 = {}
            for _ in range(epochs):
                for name, run in runs.items():
                    print(file=run.stdin, flush=True)
                    taken, top1[name] = map(float, answer(run))
                    seconds[name].append(taken)
        for name, times in seconds.items():
            median = statistics.median(times)
            ratio = f"  {statistics.median(seconds['other']) / median:.2f}× as fast" if other else ""
            spread = f"{min(times):.1f} to {max(times):.1f}"
            print(f"  {label:20}{name:6}{median:6.1f} CPU s ({spread})  top-1 {top1[name]:.2f}{ratio}", flush=True)
