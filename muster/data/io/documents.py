"""Parses JSON, XML and YAML within the limits. Tags, entities and references are never run."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

import msgspec
import yaml
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from muster.compat.gc_pause import gc_paused
from muster.contracts import DataError, limits
from muster.contracts.buckets import to_data_path
from muster.contracts.limits import LimitError
from muster.data.io import text

_STRING_OR_NAN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|(NaN|-?Infinity)')


def load_json(path: Path, schema: Any = Any) -> Any:
    """Returns a JSON file's content.

    `schema` may be a TypedDict of the keys that the caller reads. Skipping the other keys saves
    most of the time and memory that a large file takes.
    """
    content = text.read_text(path)
    if "NaN" in content or "Infinity" in content:  # Python writes these, but JSON lacks them.
        content = _STRING_OR_NAN.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], content)
    try:
        with gc_paused():
            return msgspec.json.decode(content, type=schema)
    except RecursionError:
        raise LimitError(f"{path}: this JSON is nested too deeply.") from None
    except msgspec.ValidationError as error:
        raise DataError(f"{path}: this JSON has unexpected content: {error}.") from None
    except msgspec.DecodeError as error:
        reason, _, offset = str(error).removeprefix("JSON is malformed: ").partition(" (byte ")
        line = content.encode().count(b"\n", 0, int(offset[:-1]) if offset else None) + 1
        raise DataError(f"{path}, line {line}: this is not valid JSON: {reason}.") from None


class _XmlBuilder(TreeBuilder):
    """Lowercases tags, drops their namespaces, and enforces the nesting limit."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._depth, self._max_depth = path, 0, limits.NESTING.value

    def start(self, tag: Any, attributes: Any, /) -> Element:
        self._depth += 1
        if self._depth > self._max_depth:
            limits.NESTING.check(self._depth, self._path)
        return super().start(tag.rpartition("}")[2].lower(), attributes)

    def end(self, tag: Any, /) -> Element:
        self._depth -= 1
        return super().end(tag.rpartition("}")[2].lower())


def load_xml(path: Path) -> Element:
    """Returns the root element, with all tags in lower case."""
    from bs4.dammit import EncodingDetector

    raw = text.read_bytes(path)
    declared = EncodingDetector.find_declared_encoding(raw) or ""
    # .NET declares UTF-16 in files that it saves as UTF-8, so only a code page is believed.
    content = text.decode(raw, path, None if declared.startswith("utf") else declared)
    body = content.lstrip()
    parser = DefusedXMLParser(target=_XmlBuilder(path))
    try:
        parser.feed(body)
        root: Element = parser.close()
    except ParseError as error:
        line = error.position[0] + content.count("\n", 0, len(content) - len(body))
        reason = str(error).partition(": line")[0]
        raise DataError(f"{path}, line {line}: this is not valid XML: {reason}.") from None
    except DefusedXmlException:
        raise LimitError(f"{path}: XML entity declarations are not read.") from None
    return root


class _UniqueKeys(yaml.constructor.BaseConstructor):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                problem = f"the key {key.value!r} is there twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _StringLoader(_UniqueKeys, yaml.BaseLoader):
    pass


class _SettingsLoader(_UniqueKeys, yaml.SafeLoader):
    """Also takes `1e-4` for a number, and the tuples that `yaml.dump` writes for lists."""


_CONSTRUCT_LIST: Any = yaml.SafeLoader.construct_yaml_seq
_SettingsLoader.add_constructor("tag:yaml.org,2002:python/tuple", _CONSTRUCT_LIST)
_SettingsLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def load_yaml(path: Path) -> Any:
    """Returns a dataset's YAML with every scalar as a string: a class may be `no` or `1.10`."""
    return _load_yaml(path, _StringLoader)


def load_settings_yaml(location: str) -> Any:
    """Returns the typed values in another program's config file, at a path or a URL."""
    return _load_yaml(to_data_path(location), _SettingsLoader)


def _load_yaml(path: Path, loader: Any) -> Any:
    content = text.read_text(path)
    limits.check_yaml(content, path)
    try:
        return yaml.load(content, loader)
    except yaml.YAMLError as error:
        raise DataError(limits.format_yaml_error(error, content, path)) from None
    except RecursionError:
        raise DataError(f"{path}: this YAML is nested too deeply.") from None
