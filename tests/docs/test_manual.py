"""Builds the manual, and checks its links, its search index and its generated reference."""

import inspect
import re
import subprocess
import sys

import pytest
from bs4 import BeautifulSoup
from support import ROOT, read_json

import muster
from muster.cli.main import COMMANDS
from muster.registry import entries, keys

PAGES = sorted((ROOT / "docs").rglob("*.md"))

BUILD = """
import sys
from mkdocs.__main__ import cli
cli(["build", "--strict", "--site-dir", sys.argv[1]], standalone_mode=False)
assert "tensorflow" not in sys.modules, "the build imported TensorFlow"
"""

# What a practitioner would search for, by the page that must be among the results.
SEARCH_TERMS = {
    "guides/training": "early stopping, gradient accumulation, gradient clipping, SyncBN, "
    "mixed precision, AMP, loss scaling, EMA, SWA, Lookahead, weight decay, fine-tuning, "
    "transfer learning, freeze, warmup, learning rate schedules, XLA, reproducibility, "
    "learning rate finder, range test",
    "guides/checkpoints": "resume, warm start, preemption",
    "guides/cloud_storage": "cloud storage, S3",
    "guides/compare": "confidence intervals, significance test, bootstrap, t-test, Bonferroni",
    "guides/lineage": "lineage, provenance, cached pipeline, reproduce",
    "guides/splits": "K-fold, cross-validation, stratified, out-of-fold",
    "guides/data": "data leakage, splits, corrupt",
    "guides/devices": "Multi-GPU, distributed training, data parallelism, TPU, Slurm",
    "guides/export": "SavedModel, TFLite, deployment",
    "guides/extending": "custom metrics, callbacks, GAN",
    "guides/pretrained": "Hugging Face, timm, LoRA, linear probe, zero-shot, ViT, DINOv2",
    "guides/model_garden": "params_override, model_dir, init_checkpoint, TFDS",
    "guides/predict": "inference",
    "guides/runs": "experiment tracking, TensorBoard, MLflow",
    "guides/input": "throughput, bottleneck",
    "guides/speed": "profiling",
    "guides/sweeps": "hyperparameter tuning, grid search, Bayesian optimization, pruning",
    "guides/tasks/classification": "data augmentation, Mixup, CutMix, RandAugment, multi-label, "
    "label smoothing, class imbalance, confusion matrix",
    "guides/tasks/detection": "mAP, mean average precision, IoU, NMS, non-maximum suppression, "
    "Soft-NMS, confidence threshold, anchor, focal loss, FPN, DETR, sliced inference",
    "guides/tasks/nas": "NAS, DARTS, supernet",
    "guides/tasks/reinforcement": "PPO, GAE, rollout",
    "guides/tasks/segmentation": "Mask R-CNN, Faster R-CNN, mIoU, RPN, RLE",
    "guides/tasks/semantic": "U-Net, mIoU, Dice, sliding windows, palette, Cityscapes",
    "guides/tasks/tables": "tabular data, regression, RMSE, leakage, one-hot",
    "guides/tasks/text": "BERT, RoBERTa, tokenizer, truncation, padding",
    "reference/data_formats": "COCO, YOLO, Pascal VOC, TFRecords",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The manual, built in strict mode by a process that must not import TensorFlow."""
    folder = tmp_path_factory.mktemp("site")
    argv = [sys.executable, "-c", BUILD, folder]
    build = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert build.returncode == 0, build.stdout + build.stderr
    return folder


def search_sections(site, page):
    """Returns the searchable text of each section of a page, by its title."""
    return {
        strip_tags(section["title"]): strip_tags(f"{section['title']} {section['text']}", " ")
        for section in read_json(site / "search" / "search_index.json")["docs"]
        if section["location"].startswith(f"{page}.html")
    }


def strip_tags(html, separator=""):
    return BeautifulSoup(f"<p>{html}</p>", "html.parser").get_text(separator)


def read_without_python(page):
    return re.sub(r"(?s)```python.*?```", "", page.read_text("utf-8"))


def built_in_entries(kind):
    return {
        name: entry
        for name, entry in entries.of_kind(kind).items()
        if entry.target.__module__.startswith("muster.")
    }


def test_searching_finds_the_terms_of_the_field(site):
    separator = read_json(site / "search" / "search_index.json")["config"]["separator"]

    def tokenize(text):
        return f" {' '.join(filter(None, re.split(separator, text)))} "

    missing = []
    for page, terms in SEARCH_TERMS.items():
        text = tokenize(" ".join(search_sections(site, page).values()))
        for term in terms.split(", "):
            # Names keep their case, so that "feature map" does not count as "mAP".
            if tokenize(term) not in (text.lower() if term.islower() else text):
                missing.append((page, term))
    assert not missing


def test_the_reference_has_every_entry_and_setting(site):
    sections = search_sections(site, "reference/settings")
    assert "detection" in built_in_entries("task")
    assert set(keys.TOP_LEVEL) <= set(sections["Top-level keys"].split())
    for group in entries.GROUPS:
        for name, entry in built_in_entries(group).items():
            words = f"{sections[group]} {sections[f'{group}={name}']}".split()
            assert {f"{group}.{setting}" for setting in entry.params} <= set(words)
    for kind in entries.PARTS:
        assert set(built_in_entries(kind)) <= set(sections.get(kind, "").split())


def test_a_setting_shows_its_type_default_and_description(site):
    page = BeautifulSoup((site / "reference/settings.html").read_text("utf-8"), "html.parser")
    rows = [[cell.text for cell in row("td")] for row in page("tr") if row.td]
    assert all(all(row) for row in rows if len(row) == 4)
    defaults = {row[0]: row[2] for row in rows if len(row) == 4}
    assert (defaults["trainer.accumulate"], defaults["tasks.NAME.weight"]) == ("1", "1.0")
    assert defaults["trainer.l2_exclude"] == "(^|/)(bias|gamma|beta)$"


def test_the_reference_has_every_recipe_and_command(site):
    recipes = search_sections(site, "reference/recipes")
    assert {f"{path.parent.name}={path.stem}" for path in ROOT.glob("conf/*/*.yaml")} < set(recipes)
    commands = search_sections(site, "reference/commands")
    for name in COMMANDS:
        assert f"usage: muster {name}" in commands[f"muster {name}"]
    assert "--multirun" in commands["muster"] and "--coco-ids" in commands["muster predict"]


def test_the_reference_has_every_public_name_and_method(site):
    anchors = set(re.findall(r' id="([\w.]+)"', (site / "reference/api.html").read_text("utf-8")))
    expected = {f"muster.{name}" for name in muster.__all__}
    for name in muster.__all__:
        if name[0].isupper() and inspect.isclass(cls := getattr(muster, name)):
            methods = [key for key, value in vars(cls).items() if inspect.isfunction(value)]
            expected |= {f"muster.{name}.{method}" for method in methods if method[0] != "_"}
    assert "muster.HostMetric.update" in expected
    assert expected | {"muster.register.model", "muster.register.lookup"} <= anchors


def test_no_page_loads_anything_from_another_host(site):
    for page in site.rglob("*.html"):
        html = page.read_text("utf-8")
        assert not re.findall(r'<(?:script|link|img|iframe)\b[^>]*="(?:https?:)?//.*?>', html)
        assert 'class="mermaid"' not in html  # The theme would fetch a script for it.


def test_links_work_without_building_the_site():
    broken = [
        (page.name, target)
        for page in [ROOT / "README.md", *PAGES]
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", read_without_python(page))
        if not (page.parent / target).exists()
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert not [page for page in PAGES if f"]({page.relative_to(ROOT)})" not in readme]


def test_every_setting_that_a_page_mentions_exists():
    known = {
        f"{group}.{setting}"
        for group in entries.GROUPS
        for entry in built_in_entries(group).values()
        for setting in ("name", *entry.params)
    }
    known |= {"data.json", "data.yaml", "data.md", "model.tflite", "model.onnx"}  # Files.
    known |= {"trainer.critic"}  # An example.
    known |= {"task.losses"}  # Model Garden's own key.
    known |= {"model.compile", "model.supplied_losses", "model.classes"}  # Attributes of a model.
    pattern = rf"(?<![\w./-])(?:{'|'.join(entries.GROUPS)})\.\w+(?![\w*(\[])"
    unknown = [
        (page.name, key)
        for page in [ROOT / "README.md", *PAGES]
        if page.name not in ("architecture.md", "results.md")  # These also name source files.
        for key in re.findall(pattern, read_without_python(page))
        if key not in known
    ]
    assert not unknown
