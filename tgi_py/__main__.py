"""`python -m tgi_py`: the same as the `tgi-py` command."""

from tgi_py.cli.main import main

main()
