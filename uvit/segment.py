"""`accelerate launch uvit/segment.py`"""

from uvit.launch import Launch, run_job, run_script
from uvit.paper.options import SegmentOptions
from uvit.training.machine import Machine


def main(options: SegmentOptions, launch: Launch) -> None:
    """Score a model's attention maps as masks (Table 3). A model whose weights are not here is trained first."""
    run_job(options.job(), launch, Machine(launch.runtime()))


if __name__ == "__main__":
    run_script(main)
