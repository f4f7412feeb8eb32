"""The parts of `versus.py`: the workloads, the contenders, and the clock that times them all."""
