"""Time what a user waits for, each in a new process, in turns with another checkout. Run it while nothing else runs."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import checkouts
import tyro

from uvit.runs.job import digest

OPEN = "import sys, pathlib, uvit.data.catalogue as c; c.open_data(sys.argv[1], pathlib.Path(sys.argv[2]))"


def copy_records(folder: Path, count: int) -> None:
    """Committed trainings under other seeds: files to time a reader on, and no results."""
    originals = sorted((checkouts.THIS / "results/records").glob("train-*.json"))
    (folder / "records").mkdir(parents=True)
    for seed, path in enumerate(islice(cycle(originals), count)):
        record = json.loads(path.read_bytes())
        record["job"]["seed"] = seed
        record["id"] = f"{record['id'].rsplit('-', 2)[0]}-s{seed}-{digest(record['job'])}"
        record["name"] = f"{record['id']}.{record['data']['fingerprint'][:8]}"
        (folder / "records" / f"{record['name']}.json").write_text(json.dumps(record))


def commands(checkout: Path, dataset: str, data_dir: Path, many: Path, count: int) -> dict[str, list]:
    """Python's arguments for each wait. They share a cache, so the first opening comes before all that read data."""
    opening = ["-c", OPEN, dataset, data_dir.resolve()]
    return {
        "import uvit": ["-c", "import uvit"],
        "import uvit, and build a model": ["-c", "import uvit; uvit.create_model('uvit')"],
        "uvit --help": ["-m", "uvit.cli", "--help"],
        f"{dataset}, first opening": opening,
        f"{dataset}, second opening": opening,
        "papermill table5": ["-m", "papermill", checkout / "notebooks/table5.ipynb", "out.ipynb"],
        "uvit compare, demo": [
            "-m",
            "uvit.cli",
            "compare",
            "vit",
            "uvit",
            "--budget",
            "demo",
            "--results-dir",
            "results",
        ],
        f"uvit.records(), {count:,}": ["-c", f"import uvit; assert len(uvit.records({str(many)!r})) == {count}"],
    }


def seconds_for(arguments: list, environment: dict[str, str], folder: Path) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: {arguments} failed\n{done.stderr}")
    return time.perf_counter() - start


def main(
    data_dir: Path, other: Path | None = None, dataset: str = "cifar100", records: int = 5000, repeats: int = 3
) -> None:
    """Args:
    other: Another checkout. Its dependencies must be installed here.
    """
    contenders = checkouts.contenders(other)
    with tempfile.TemporaryDirectory() as temporary:
        copy_records(many := Path(temporary, "many"), records)
        waits = {name: commands(path, dataset, data_dir, many, records) for name, path in contenders.items()}
        seconds: dict[str, dict[str, list[float]]] = {wait: {name: [] for name in contenders} for wait in waits["ours"]}
        for _ in range(repeats):
            shutil.rmtree(turn := Path(temporary, "turn"), ignore_errors=True)
            for wait, times in seconds.items():
                for name, checkout in contenders.items():
                    (scratch := turn / name).mkdir(parents=True, exist_ok=True)
                    environment = checkouts.environment(checkout, data_dir, scratch)
                    times[name].append(seconds_for(waits[name][wait], environment, scratch))
    print(f"Seconds: medians of {repeats}, with range")
    for wait, times in seconds.items():
        cells = (f"{name} {statistics.median(s):5.1f} ({min(s):.1f} to {max(s):.1f})" for name, s in times.items())
        print(f"  {wait:32}" + "".join(f"{cell:32}" for cell in cells).rstrip())


if __name__ == "__main__":
    tyro.cli(main)
