"""`python -m toolaware` is the `toolaware` command."""

from toolaware.cli import main

if __name__ == "__main__":
    main()
