"""`python -m stager`."""

from stager.cli.main import main

main()
