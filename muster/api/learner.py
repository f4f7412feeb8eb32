"""`muster.Learner`: a model and an optimizer that the caller's own loop feeds with arrays."""

from __future__ import annotations

import inspect
import io
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muster.config.run_config import RunConfig
from muster.contracts import Batch, ConfigError, DataError, DataSpec
from muster.contracts.facts import Facts
from muster.registry import entries, keys, register, values

Declared = Mapping[str, tuple[Any, Sequence[int]]]

_FORMAT = 1
_STATE_PREFIX = "muster:"  # Begins the names in a saved file that are not the model's.
# These settings belong to the loop, the run folder or the data, none of which a learner has.
_LOOP_KEYS = (
    "run_dir mlflow reuse schedule.reference_batch_size trainer.epochs trainer.batch_size "
    "trainer.eval_batch_size trainer.eval_every trainer.checkpoint_every trainer.keep_checkpoints "
    "trainer.monitor trainer.goal trainer.patience trainer.log_every trainer.log_inputs "
    "trainer.picture_threshold "
    "trainer.pictures trainer.profile trainer.swa_batches trainer.steps_per_loop "
    "trainer.input_workers trainer.callbacks"
)


class Learner:
    """A model with its optimizer, for your own training loop. Each call makes one update.

    Args:
        *arguments: Overrides for `model`, `optimizer`, `schedule`, `strategy`, `trainer` and the
            top-level keys, and the command's flags for plug-ins and config folders.
        inputs: The dtype and the shape of one example's arrays, by name, as in
            `{"x": ("float32", [4])}`. The first feeds the model.
        labels: The same, for the arrays that only the loss reads.
        loss: A function of the batch, with all its arrays, and the model's outputs. It gives one
            value per example, or a dict of such. With a single label, a registered loss's name,
            or a function of `keras.losses`.
        classes: The class names, or their number, for the `DataSpec` that the model gets.
        facts: Further `DataSpec.facts` for the model.

    Attributes:
        figures: The metrics of the last update: its losses, gradient norm and learning rate.

    Raises:
        ConfigError: For a mistake in the settings or the declarations.
    """

    def __init__(
        self,
        *arguments: str,
        inputs: Declared,
        labels: Declared,
        loss: Callable[[Batch, Any], Any] | str,
        classes: Sequence[str] | int = (),
        facts: Mapping[str, Any] | None = None,
    ) -> None:
        from muster.cli import console
        from muster.engine.fed.learner import LearnerState

        if not inputs:
            raise ConfigError('A learner needs an input, as in inputs={"x": ("float32", [4])}.')
        if twice := inputs.keys() & labels.keys():
            raise ConfigError(f"{min(twice)!r} is both an input and a label.")
        example = {name: _zeros(name, spec) for name, spec in {**inputs, **labels}.items()}
        first = next(iter(example.values()))
        label_shape = list(example[next(iter(labels))].shape) if labels else None
        inferred = Facts(
            pixels=first.dtype == np.uint8 and first.ndim == 3, label_shape=label_shape
        )
        names = tuple(map(str, range(classes) if isinstance(classes, int) else classes))
        spec = DataSpec(first.shape, names, facts=inferred.to_dict() | dict(facts or {}))
        class_label = next(iter(labels), None) if loss == "cross_entropy" else None
        with console.showing_log():
            config, function = _compose(arguments), _loss_function(loss, list(labels))
            self._state = LearnerState(config, spec, example, function, class_label)
        self.figures: dict[str, float] = {}

    @property
    def step(self) -> int:
        """The number of updates made so far."""
        return self._state.progress.step

    def __call__(self, batch: Mapping[str, Any] | None = None, /, **arrays: Any) -> float:
        """Makes one update from the declared arrays, in a dict or by keyword. Returns the loss.

        Raises:
            DataError: For an array that is missing or does not fit. The model is then unchanged.
            MusterError: If the loss or its gradient is not finite. The update is then undone.
        """
        self.figures = self._state.update(_positional_or_keywords(batch, arrays))
        return self.figures["loss"]

    def predict(self, inputs: Any = None, /, **arrays: Any) -> Any:
        """Returns the model's outputs for a batch of the first input, given bare or by name."""
        return self._state.predict(_positional_or_keywords(inputs, arrays))

    def get_weights(self) -> dict[str, np.ndarray]:
        """Returns copies of the variables by name: the EMA or SWA weights, if there are any."""
        return self._state.get_weights()

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Sets the variables from `get_weights` of the same model. The optimizer state is kept."""
        self._state.set_weights(weights)

    def save(self, path: str | os.PathLike[str], *, resumable: bool = False) -> None:
        """Writes the weights as `.npz`, and if `resumable` the optimizer, averages and step too."""
        from muster.runs import storage

        arrays: dict[str, Any] = self.get_weights()
        if resumable:
            state = self._state.get_state() | {"format": np.array(_FORMAT)}
            arrays |= {_STATE_PREFIX + name: array for name, array in state.items()}
        np.savez(content := io.BytesIO(), **arrays)
        storage.write_atomic(Path(os.path.abspath(os.path.expanduser(path))), content.getvalue())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Reads all that `save` wrote. A file that does not fit changes nothing."""
        from muster.data.io.arrays import load_npz

        if not (file := Path(path).expanduser()).is_file():
            raise DataError(f"There is no file {file}.")
        weights = load_npz(file)
        names = [name for name in weights if name.startswith(_STATE_PREFIX)]
        state = {name.removeprefix(_STATE_PREFIX): weights.pop(name) for name in names}
        try:
            if not state:
                self.set_weights(weights)
            elif np.array_equal(state.pop("format", 0), _FORMAT):
                self._state.restore(weights, state)
            else:
                raise DataError(
                    f"It is not of format {_FORMAT}. A later Muster may have written it."
                )
        except DataError as error:
            raise DataError(f"Cannot load {file}. {error}") from None


def _positional_or_keywords(positional: Any, by_keyword: Mapping[str, Any]) -> Any:
    if positional is not None and by_keyword:
        raise DataError("Give the arrays as one argument or by keyword, not both.")
    return by_keyword if positional is None else positional


def _zeros(name: str, declared: Any) -> np.ndarray:
    if not (isinstance(name, str) and name.isidentifier()) or name == "index":
        raise ConfigError(f"An array cannot be called {name!r}. Choose another plain name.")
    try:
        dtype, shape = declared
        zeros = np.zeros(shape, getattr(dtype, "as_numpy_dtype", dtype))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f'{name!r}: declare a dtype and the shape of one example, as in ("float32", [4]), '
            f"not {declared!r} ({error})."
        ) from None
    if zeros.dtype.kind not in "biuf":
        raise ConfigError(f"{name!r}: {zeros.dtype} is not numeric, so it cannot go to a device.")
    return zeros


def _loss_function(loss: Any, labels: list[str]) -> Callable[[Batch, Any], Any]:
    if callable(loss) and not str(getattr(loss, "__module__", "")).startswith("tf_keras."):
        return loss  # type: ignore[no-any-return]
    if callable(loss) and not inspect.isfunction(loss):
        raise ConfigError(
            "A Keras loss object gives one mean, and a learner needs a value per example. Give a "
            "function, such as keras.losses.mean_squared_error."
        )
    name, function = (
        (loss.__name__, loss) if callable(loss) else (loss, register.lookup("loss", str(loss)))
    )
    if len(labels) != 1:
        raise ConfigError(
            f"loss={name!r} takes one label. For {labels}, give a function of the batch and the "
            "outputs."
        )
    return lambda batch, outputs: {name: function(batch[labels[0]], outputs)}


def _compose(argv: Sequence[str]) -> RunConfig:
    from muster.cli import arguments

    if invalid := [argument for argument in argv if not isinstance(argument, str)]:
        raise ConfigError(
            f'muster.Learner takes strings such as "optimizer=adam", not {invalid[0]!r}.'
        )
    parser = arguments.Parser(add_help=False)
    parser.prog = "muster.Learner"
    parser.add_plugins()
    parser.add_argument("--config-dir", "-cd")
    parser.add_overrides()
    parser.set_defaults(config_path=None, config_name="learner")
    args = parser.read(argv)
    for line in args.overrides:
        if line.lstrip("+~").partition("=")[0].partition(".")[0] in ("task", "tasks", "data"):
            raise ConfigError(f"{line}: a learner's caller supplies the loss and the data.")
    composed = arguments.make_composer(args).compose(args.overrides)
    if task := composed.choices.get("task"):
        raise ConfigError(f"The recipe chooses task={task}, but a learner's caller is its task.")
    config = composed.config
    chosen = {group: {"name": config[group]["name"]} for group in entries.RUN_GROUPS}
    defaults, flat = dict(keys.complete(chosen)), keys.flatten(config)
    flat["reuse"] = composed.run.reuse
    defaults = defaults.pop("") | keys.flatten(defaults)
    for key in _LOOP_KEYS.split():
        if flat[key] != defaults[key]:
            raise ConfigError(
                f"{key}={values.format_value(flat[key])}: this does not apply to a learner, whose "
                "caller runs the loop and chooses each batch."
            )
    return composed.run
