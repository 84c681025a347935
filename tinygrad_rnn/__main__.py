"""`python -m tinygrad_rnn` is the `tinygrad-rnn` command."""

from .cli import main

if __name__ == "__main__":
    main()
