"""Makes `python -m baton_cli` the `baton` command."""

from baton_cli.main import main

main()
