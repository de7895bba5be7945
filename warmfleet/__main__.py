"""`python -m warmfleet`."""

from warmfleet.cli.main import main

main()
