"""`python -m uvit.cli`"""

from uvit.cli.commands import main

if __name__ == "__main__":
    main()
