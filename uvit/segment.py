"""`accelerate launch uvit/segment.py`"""

from uvit.paper.launch import Launch, run_job, run_script
from uvit.paper.options import SegmentOptions


def main(options: SegmentOptions, launch: Launch) -> None:
    """Score a model's attention maps as masks (Table 3). A model whose weights are not here is trained first."""
    job = options.job()
    run_job(job, launch.runner(job.budget), launch.rerun)


if __name__ == "__main__":
    run_script(main)
