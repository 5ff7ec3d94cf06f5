"""Where `uvit` and `python -m uvit.cli` start. The list of commands is printed without waiting for torch."""

import sys

HELP = """usage: uvit COMMAND [FLAGS]

  plan       List jobs as done, partial or missing, with their commands and their cost.
  run        Run the jobs that have no record, side by side.
  compare    Compare architectures fairly: matched parameters, the same sweep, several seeds.
  reproduce  Run notebooks, and export them as one linked HTML report.
  evaluate   Print a model's top-1, top-5 and loss on a data set.
  predict    Label images, and print a CSV row for each.
  download   Fetch a data set's official files.

`uvit COMMAND --help` lists a command's flags."""


def main() -> None:
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(HELP)
        return
    from uvit.cli import commands

    commands.main()


if __name__ == "__main__":
    main()
