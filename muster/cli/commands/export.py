"""`muster export RUN`."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from muster.cli import console, inference_arguments
from muster.config.overrides import parse_override
from muster.contracts import ConfigError
from muster.inference import export, export_folder, loading
from muster.inference.predictor import Predictor
from muster.registry.component import Component

log = logging.getLogger("muster")


def command(argv: list[str]) -> int:
    """Exports a run's model. Success is reported only once the export has passed its check."""
    parser = inference_arguments.make_parser(
        "export", "Writes a run's model, and checks it against the checkpoint."
    )
    parser.add_overrides()
    format_help = "savedmodel (the default), litert, or your own, with format.KEY=VALUE settings"
    parser.add_argument("--format", metavar="NAME", default="savedmodel", help=format_help)
    parser.add_argument("--output", metavar="DIR", help="by default, RUN/export/FORMAT")
    check_help = "check on this, not on validation examples; may be repeated"
    parser.add_repeatable("--check", "FILE_OR_FOLDER", check_help)
    parser.add_force()
    args = parser.read(argv)
    if invalid := [word for word in args.overrides if "=" not in word]:
        raise ConfigError(f"{invalid[0]}: expected KEY=VALUE. To name the folder, use --output.")
    # A GPU would round convolutions to fewer bits, and so blur the check.
    fixed = ["precision=float32", "strategy.device=cpu", "trainer.eager=false"]
    run = inference_arguments.open_run(args.run, args.plugin)
    own = [parse_override(line) for line in args.overrides if line.startswith("format.")]
    settings = {x.key_or_group.removeprefix("format."): x.value() for x in own}
    kind = Component.from_dict("export_format", {**settings, "name": args.format}, "format.")
    overrides = [line for line in args.overrides if not line.startswith("format.")]
    inference = loading.configure(
        run, overrides, args.checkpoint, args.task, runtime_keys=("reuse",), fixed=fixed
    )
    name = "-".join(filter(None, [args.task, args.format]))
    if "://" in (output := args.output or str(run.path / "export" / name)):
        raise ConfigError(f"{output} is not a local folder. Name one with --output.")
    folder = Path(output).expanduser()
    export_folder.check(folder, args.format, force=args.force)
    key = export.compute_key(inference, kind, args.check)
    if inference.config.reuse and export_folder.is_up_to_date(folder, key):
        console.say(f"Reusing {folder}, which has the same weights, settings and code.")
        return 0
    if (precision := run.config().get("precision", "float32")) != "float32":
        log.info("The run has precision=%s, and the export computes in float32.", precision)

    record = export.export(Predictor(inference), kind, folder, args.check, key, force=args.force)
    console.say(f"weights of step {record['step']} ({args.checkpoint})")
    for signature, check in record["signatures"].items():
        console.say(f"\n{signature}", "bold")
        console.table(_describe_check(check, kind.build().batch_size))
    console.say(f"\nsaved in {folder}")
    return 0


def _describe_check(check: Mapping[str, Any], batch_size: int | None) -> list[list[str]]:
    def describe(name: str, tensor: Mapping[str, Any]) -> str:
        sides = [batch_size or "batch", *(side or "any" for side in tensor["shape"])]
        return f"{name} {tensor['dtype']}[{', '.join(map(str, sides))}]"

    rows = []
    for key in ("inputs", "outputs"):
        rows.append([f"  {key}", "; ".join(describe(*tensor) for tensor in check[key].items())])
    outcome = "with nothing found"
    if check["difference"] is not None:
        outcome = f"within {check['difference']:.1e} of the checkpoint"
    return [*rows, ["  checked", f"{check['checked']} examples, {outcome}"]]
