"""`python -m tfrex` is the `tfrex` command."""

from tfrex.cli import main

main()
