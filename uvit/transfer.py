"""`accelerate launch uvit/transfer.py`"""

from uvit.launch import Launch, run_job, run_script
from uvit.paper.options import TransferOptions
from uvit.training.machine import Machine


def main(options: TransferOptions, launch: Launch) -> None:
    """Probe or fine-tune a pre-trained model (Table 4). A backbone whose weights are not here is trained first."""
    run_job(options.job(), launch, Machine(launch.runtime()))


if __name__ == "__main__":
    run_script(main)
