"""`python -m muster`."""

from muster import main

main()
