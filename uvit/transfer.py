"""`accelerate launch uvit/transfer.py`"""

from uvit.paper.launch import Launch, run_job, run_script
from uvit.paper.options import TransferOptions


def main(options: TransferOptions, launch: Launch) -> None:
    """Probe or fine-tune a pre-trained model (Table 4). A backbone whose weights are not here is trained first."""
    job = options.job()
    run_job(job, launch.runner(job.budget), launch.rerun)


if __name__ == "__main__":
    run_script(main)
