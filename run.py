"""The `muster` command, from a checkout."""

import muster

if __name__ == "__main__":
    muster.main()
