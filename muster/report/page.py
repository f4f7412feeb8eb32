"""Renders a template as one HTML page that needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
import time
from pathlib import Path
from typing import Any

import jinja2

_TEMPLATES = Path(__file__).with_name("templates")


def render_page(name: str, **values: Any) -> str:
    """Its Content-Security-Policy allows its one script, and no requests."""
    script, template = (_read(f"{name}.{suffix}") for suffix in ("js", "html"))
    jinja = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    jinja.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return jinja.from_string(template).render(
        date=time.strftime("%Y-%m-%d %H:%M %Z"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style="".join(_read(f"{sheet}.css") for sheet in dict.fromkeys(["report", name])),
        **values,
    )


def _read(name: str) -> str:
    return (_TEMPLATES / name).read_text("utf-8")
