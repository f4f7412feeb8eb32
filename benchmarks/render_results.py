"""Renders docs/results.md and the README's table from results/*.json and templates/."""

from __future__ import annotations

import argparse
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import indexing
import input_cost
import jinja2
import learning
import published_models
import versus_model_garden
from garden_experiments import PROJECTS
from harness.measurement import RESULTS, Measurement, format_number
from harness.muster_internals import list_garden_families
from harness.process import ROOT, read_json

README_TABLE = re.compile(r"(?<=<!-- results:start -->\n).*(?=<!-- results:end -->)", re.DOTALL)


class Results:
    """One benchmark's stored measurements, as in `results["scenes"]["AP50"]`."""

    def __init__(self, path: Path) -> None:
        self.parts: dict[str, dict[str, Measurement]] = {}
        self._provenance: dict[str, Mapping[str, Any]] = {}
        for part, entries in read_json(path).items():
            for name, entry in entries.items():
                if "nonstandard" in entry:
                    raise ValueError(f"{path}: {part} was not measured by a standard run.")
                fields = (entry[key] for key in ("value", "unit", "spread", "samples"))
                self.parts.setdefault(part, {})[name] = Measurement(*fields)
                self._provenance[part] = entry  # A part is always measured as a whole.

    def __getitem__(self, part: str) -> dict[str, Measurement]:
        return self.parts[part]

    def cpu(self, part: str) -> str:
        return self._provenance[part]["cpu"]

    def provenance(self) -> str:
        """Returns the sentences that state the CPU and commit of every part."""
        groups = defaultdict(list)
        for part, entry in self._provenance.items():
            groups[f"on {entry['cpu']} at commit {entry['commit']}"].append(f"`{part}`")
        usual, *others = sorted(groups, key=lambda where: -len(groups[where]))
        exceptions = "; ".join(f"{', '.join(groups[where])} {where}" for where in others)
        return f"Measured {usual}, except {exceptions}." if others else f"Measured {usual}."


def render(results_dir: Path = RESULTS) -> dict[Path, str]:
    """Returns the up-to-date content of docs/results.md and README.md."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT / "benchmarks" / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "number": lambda m, digits=3: format_number(m.value, digits),
        "fixed": lambda m, decimals: f"{m.value:.{decimals}f}",
        "works_in": lambda part, results: results[part]["works"].value,
        "range": lambda m, digits=3: " to ".join(format_number(x, digits) for x in m.spread),
    }
    context = {path.stem: Results(path) for path in results_dir.glob("*.json")}
    context["speed_targets"] = versus_model_garden.TARGETS
    context["learning_cases"] = learning.CASES
    context["models"] = published_models.MODELS
    context["memory_per_image_target"] = indexing.MEMORY_PER_IMAGE
    context["garden_families"] = [*list_garden_families().items(), ("projects", PROJECTS)]
    context["assumed_rates"] = input_cost.ASSUMED_RATES
    table = environment.get_template("readme_table.md.jinja").render(context)
    return {
        ROOT / "docs" / "results.md": environment.get_template("results.md.jinja").render(context),
        ROOT / "README.md": README_TABLE.sub(lambda _: table, (ROOT / "README.md").read_text()),
    }


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for path, text in render().items():
        path.write_text(text)
