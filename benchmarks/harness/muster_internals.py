"""Everything that the benchmarks need from Muster beyond its public API.

No other benchmark file imports an internal module, so only this one follows a refactoring.
Importing it must not load TensorFlow, whose memory would count towards `indexing.py`'s results.
"""

from __future__ import annotations

import itertools
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from harness.process import ROOT
from muster import ConfigError, Data, DataSpec
from muster.cli import arguments, console
from muster.config.run_config import RunConfig
from muster.data.io import image_cache
from muster.data.loader import ShardSpec
from muster.engine.distribute import hardware
from muster.engine.experiment import Experiment
from muster.engine.loop import inputs
from muster.engine.workers.pool import InputPool
from muster.models.cells.genotype import Genotype
from muster.models.cells.networks import OPERATIONS
from muster.registry import entries, plugins
from muster.tasks.garden.settings import catalogue
from muster.tasks.search.evolution import SearchSpace

plugins.load()


def compose_config(argv: Sequence[str]) -> dict[str, Any]:
    """Returns the validated config for the arguments of the `muster` command."""
    return _compose(argv).to_dict()


def _compose(argv: Sequence[str]) -> RunConfig:
    parsed = arguments.parse_run_arguments(list(argv), sys.argv[0])
    return arguments.make_composer(parsed).compose(parsed.overrides).run


def load_dataset(source: str, path: Path) -> Data:
    """Reads a dataset as `data=SOURCE data.path=PATH` does."""
    return entries.find("data", source).target(None, path=path)


def count_trainable_parameters(model: str, classes: int) -> int:
    """Builds a model preset at its default image size, and counts its trainable parameters."""
    config = _compose([f"model={model}"])
    side = config.data.settings["image_size"]
    built = config.model.build(DataSpec((side, side, 3), range(classes)))
    return sum(variable.shape.num_elements() for variable in built.trainable_weights)


def sample_genotype(nodes: int, seed: int) -> bytes:
    """Returns the genotype.json of a random pair of cells."""
    path = SearchSpace(nodes, len(OPERATIONS) - 1).draw(np.random.default_rng(seed))
    return Genotype.from_path(path, OPERATIONS[1:]).to_bytes()


class InputPipeline:
    """The training input for the arguments of the `muster` command, without the model."""

    def __init__(self, argv: Sequence[str]) -> None:
        with console.showing_log():
            self._experiment = experiment = Experiment.load(_compose(argv))
        if experiment.is_fed:
            raise ConfigError("This task's trainer makes its own batches, so it has no input.")
        self._loader = inputs.StepLoader(experiment, ShardSpec(), experiment.trainer.accumulate)
        self._steps = (dict.fromkeys(experiment.tasks, step) for step in itertools.count())
        self.steps_per_epoch = math.ceil(experiment.steps_per_epoch)
        batches = [x for split in self.load().values() for x in split.values()]
        self.examples_per_step = sum(batch["index"].size for batch in batches)
        self.bytes_per_step = sum(x.nbytes for batch in batches for x in batch.values())

    def load(self) -> inputs.StepBatch:
        """Makes the next step's batches on the calling thread."""
        return self._loader.load(next(self._steps))

    @contextmanager
    def stream(self, workers: int, threads: int = 1) -> Iterator[Iterator[inputs.StepBatch]]:
        """Yields the next steps' batches, as that `trainer.input_workers` prepares them."""
        pool = InputPool(workers, threads)
        with (
            console.showing_log(),
            closing(pool),
            closing(self._loader.stream(self._steps, pool)) as batches,
        ):
            yield batches


def count_cores() -> int:
    return hardware.cores()


def use_image_cache(megabytes: int, folder: Path | None = None) -> None:
    """Gives this process, and those that it starts, another image cache."""
    os.environ["MUSTER_IMAGE_CACHE_MB"] = str(megabytes)
    os.environ["MUSTER_IMAGE_CACHE_DIR"] = str(folder or "")
    image_cache._shared = None


def check_gpu_kernels(argv: Sequence[str], precision: str, large: int) -> tuple[list[str], int]:
    """Returns the ops of a run's step that a GPU would leave to the host, and the count of all."""
    sys.path.append(str(ROOT / "tests" / "helpers"))
    import kernel_check

    return kernel_check.check_run(argv, precision, large)


def score_exports(run_dir: Path, formats: Sequence[str], scratch: Path) -> list[dict[str, float]]:
    """Scores each export of a run on the validation split, in a process without Muster."""
    sys.path.append(str(ROOT / "tests" / "helpers"))
    import held_out

    return [held_out.scored_outside([held_out.job(run_dir, x)], scratch)[0] for x in formats]


def time_exports(run_dir: Path, names: Sequence[str], photo: Path) -> dict[str, list[float]]:
    """Returns five interleaved timings in milliseconds, each the mean of ten calls on a photo."""
    import timeit
    from functools import partial

    import numpy as np
    from PIL import Image

    from muster.inference.formats.onnx_file import Onnx
    from muster.inference.formats.saved_model import SavedModel

    pixels, calls = np.asarray(Image.open(photo).convert("RGB"))[None], {}
    for name in names:
        kind, signature = (SavedModel, "pixels") if name == "savedmodel" else (Onnx, "")
        calls[name] = partial(kind().load(run_dir / "export" / name, signature), pixels=pixels)
        calls[name]()
    rounds = [[100 * timeit.timeit(call, number=10) for call in calls.values()] for _ in range(5)]
    return dict(zip(names, np.transpose(rounds).tolist(), strict=True))


def list_garden_experiments() -> list[str]:
    return list(catalogue.list_built_in())


def list_garden_families() -> dict[str, list[str]]:
    return catalogue.group_by_family(list_garden_experiments())


def write_small_garden_config(experiment: str, folder: Path) -> Path:
    """Writes made-up records, and the YAML file that shrinks the experiment and reads them."""
    sys.path.append(str(ROOT / "tests" / "helpers"))
    import garden_samples

    changes = garden_samples.shrink(experiment, folder)
    return garden_samples.write_yaml(folder / "small.yaml", changes)
