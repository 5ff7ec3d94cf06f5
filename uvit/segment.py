"""`accelerate launch uvit/segment.py`"""

from uvit.cli.flags import SegmentOptions
from uvit.cli.launch import Launch, run_and_tell, run_script


def main(options: SegmentOptions, launch: Launch) -> None:
    """Score a model's attention maps as masks (Table 3). A model whose weights are not here is trained first."""
    workspace = launch.workspace()
    run_and_tell(options.job(workspace), workspace, launch)


if __name__ == "__main__":
    run_script(main)
