"""`python -m flowengine` is the `flowengine` command."""

from flowengine.cli.app import main

main()
