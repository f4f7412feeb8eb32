"""`muster export RUN`."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from muster.cli import console, inference_arguments
from muster.config.compose import Composer
from muster.config.overrides import parse_override
from muster.contracts import ConfigError
from muster.engine.resume import diff_configs
from muster.inference import export, export_folder, external_export, loading
from muster.inference.predictor import Predictor
from muster.registry import entries
from muster.registry.component import Component
from muster.runs import storage
from muster.runs.folder import RunFolder

log = logging.getLogger("muster")


def command(argv: list[str]) -> int:
    """Exports a run's model. Success is reported only once the export has passed its check."""
    parser = inference_arguments.make_parser(
        "export", "Writes a run's model, and checks it against the checkpoint."
    )
    parser.add_overrides()
    format_help = (
        "savedmodel (the default), onnx, litert, or your own, with format.KEY=VALUE settings"
    )
    parser.add_argument("--format", metavar="NAME", help=format_help)
    parser.add_argument("--quantize", choices=["int8", "float16"], help="for onnx and litert")
    loss_help = f"the most validation score that --quantize may cost, by default {export.MAX_LOSS}"
    parser.add_argument("--max-loss", type=float, metavar="X", help=loss_help)
    serving_help = "write the next numbered folder for TensorFlow Serving, with warm-up requests"
    parser.add_argument("--tf-serving", action="store_true", help=serving_help)
    parser.add_argument("--json", action="store_true", help="print only export.json")
    parser.add_argument("--output", metavar="DIR", help="by default, RUN/export/FORMAT")
    check_help = "check on this, not on validation examples; may be repeated"
    parser.add_repeatable("--check", "FILE_OR_FOLDER", check_help)
    parser.add_force()
    args = parser.read(argv)
    if invalid := [word for word in args.overrides if "=" not in word]:
        raise ConfigError(f"{invalid[0]}: expected KEY=VALUE. To name the folder, use --output.")
    run = inference_arguments.open_run(args.run, args.plugin)
    if hasattr(entries.find("task", run.config()["task"]["name"]).target, "start_steps"):
        return _export_external(run, args)
    args.format = args.format or "savedmodel"
    kind = _choose_format(args)
    max_loss = export.MAX_LOSS if args.max_loss is None else args.max_loss
    inference = loading.configure(
        run,
        [line for line in args.overrides if not line.startswith("format.")],
        args.checkpoint,
        args.task,
        runtime_keys=("reuse",),
        fixed=export.EXACT_RUNTIME,
        threshold=args.threshold,
    )
    kind_name = "tf_serving" if args.tf_serving else args.format
    name = "-".join(filter(None, [args.task, kind_name, kind.settings.get("quantize")]))
    folder = latest = _choose_folder(run, args, name)
    if args.tf_serving:
        version = max(export_folder.list_versions(folder, force=args.force), default=0)
        latest, folder = folder / str(version), folder / str(version + 1)
    export_folder.check(folder, args.format, force=args.force)
    key = export.compute_key(inference, kind, args.check, max_loss)
    if inference.config.reuse and export_folder.is_up_to_date(latest, key):
        if args.json:
            _print_json(storage.read_json(latest / export_folder.MARKER), latest)
        else:
            console.say(f"Reusing {latest}, which has the same weights, settings and code.")
        return 0
    if (precision := run.config().get("precision", "float32")) != "float32":
        log.info("The run has precision=%s, and the export computes in float32.", precision)

    record = export.export(
        Predictor(inference), kind, folder, args.check, key, force=args.force, max_loss=max_loss
    )
    if args.json:
        _print_json(record, folder)
        return 0
    console.say(f"weights of step {record['step']} ({args.checkpoint})")
    for signature, check in record["signatures"].items():
        console.say(f"\n{signature}", "bold")
        console.table(_describe_check(check, kind.build().batch_size, bool(record["quantization"])))
    if compared := record["quantization"]:
        console.say(f"\non {compared['examples']:,} validation examples", "bold")
        rows = [
            [side, f"{x['score']:.4f}", f"{x['bytes'] / 1e6:.2f} MB", f"{x['latency_ms']:.1f} ms"]
            for side, x in (
                ("  checkpoint", compared["checkpoint"]),
                ("  export", compared["export"]),
            )
        ]
        console.table(rows, ["", compared["metric"], "size", "latency"])
    console.say(f"\nsaved in {folder}")
    return 0


def _export_external(run: RunFolder, args: argparse.Namespace) -> int:
    composer = Composer(recorded=run.config())
    config = composer.compose(["strategy=one_device", "threads=auto", *args.overrides]).run
    advice = config.task.build().export_advice
    flags = ("format", "quantize", "max_loss", "tf_serving", "check", "task", "threshold")
    for flag in flags:
        if getattr(args, flag) not in (None, False, [], external_export.KIND):
            raise ConfigError(f"--{flag.replace('_', '-')}: not for {config.task}.\n  {advice}")
    if changes := diff_configs(config.to_dict(), run.config(), ("strategy.*", "threads")):
        raise ConfigError("These cannot change in an export:\n" + "\n".join(changes))
    folder = _choose_folder(run, args, external_export.KIND)
    record = external_export.export(run, config, args.checkpoint, folder, force=args.force)
    if args.json:
        _print_json(record, folder)
    else:
        console.say(f"weights of step {record['step']} ({args.checkpoint}), read back and equal")
        console.say(f"saved in {folder}")
    return 0


def _choose_folder(run: RunFolder, args: argparse.Namespace, name: str) -> Path:
    if "://" in (output := args.output or str(run.path / "export" / name)):
        raise ConfigError(f"{output} is not a local folder. Name one with --output.")
    return Path(output).expanduser()


def _choose_format(args: argparse.Namespace) -> Component:
    """`--quantize` and `--tf-serving` are short for the format's own settings."""
    own = [parse_override(line) for line in args.overrides if line.startswith("format.")]
    settings = {x.key_or_group.removeprefix("format."): x.value() for x in own}
    if args.tf_serving and args.format != "savedmodel":
        raise ConfigError(f"--tf-serving: it serves a SavedModel, and not --format {args.format}.")
    if args.quantize and args.format == "savedmodel":
        raise ConfigError(f"--quantize {args.quantize}: add --format onnx or --format litert.")
    if args.quantize and settings.setdefault("quantize", args.quantize) != args.quantize:
        raise ConfigError(f"--quantize {args.quantize}: format.quantize says otherwise.")
    settings = {"warmup": True, **settings} if args.tf_serving else settings
    kind = Component.from_dict("export_format", {**settings, "name": args.format}, "format.")
    is_lossy = kind.build().is_lossy
    if args.max_loss is not None and not (is_lossy and args.max_loss >= 0):
        reason = "expected a number that is 0 or more" if is_lossy else "this needs --quantize"
        raise ConfigError(f"--max-loss {args.max_loss:g}: {reason}.")
    return kind


def _print_json(record: Mapping[str, Any], folder: Path) -> None:
    print(storage.to_json({**record, "saved_in": str(folder)}, indent=1).decode(), end="")


def _describe_check(
    check: Mapping[str, Any], batch_size: int | None, is_lossy: bool
) -> list[list[str]]:
    def describe(name: str, tensor: Mapping[str, Any]) -> str:
        sides = [batch_size or "batch", *(side or "any" for side in tensor["shape"])]
        return f"{name} {tensor['dtype']}[{', '.join(map(str, sides))}]"

    rows = []
    for key in ("inputs", "outputs"):
        rows.append([f"  {key}", "; ".join(describe(*tensor) for tensor in check[key].items())])
    outcome = "with nothing found"
    if check["difference"] is not None:
        outcome = f"within {check['difference']:.1e} of the checkpoint"
    outcome += " in TensorFlow, before conversion" if is_lossy else ""
    return [*rows, ["  checked", f"{check['checked']} examples, {outcome}"]]
