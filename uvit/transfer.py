"""`accelerate launch uvit/transfer.py`"""

from uvit.cli.flags import TransferOptions
from uvit.cli.launch import Launch, run_and_tell, run_script


def main(options: TransferOptions, launch: Launch) -> None:
    """Probe or fine-tune a pre-trained model (Table 4). A backbone whose weights are not here is trained first."""
    workspace = launch.workspace()
    run_and_tell(options.job(workspace), workspace, launch)


if __name__ == "__main__":
    run_script(main)
