"""WordPiece and byte-level BPE in TensorFlow's core ops, with the ids that `tokenizers` gives."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from muster import ConfigError, tf
from muster.tasks.common.tokens.tokenizer import encode

Encoder = Callable[["tf.Tensor"], "tf.Tensor"]

_CUT = "\U0010ffff"  # A noncharacter, which marks where to split.
_UNKNOWN = "\U0010fffe"  # Another, which no vocabulary has.
_SPACE = r"\t-\r\x{85}\p{Z}"  # RE2's own \s is only ASCII.
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def tokenize(definition: str, texts: Sequence[tf.Tensor], max_length: int) -> tuple[Any, Any]:
    """Returns the ids and the type ids of a scalar string or a pair, truncated but not padded."""
    config = json.loads(definition)
    encoder = _around_added_tokens(config, _make_encoder(definition, config))
    sequences = dict(zip("AB", map(encoder, texts), strict=False))
    template = (config["post_processor"] or {}).get("pair" if texts[1:] else "single")
    template = template or [{"seq": name} for name in sequences]
    room = max_length - sum(len(part.get("ids", ())) for part in template)
    first, second = (tf.size(sequences[name]) if name in sequences else 0 for name in "AB")
    # The longer one is cut first. If both must be, it keeps the odd token.
    limits = {"A": tf.maximum(room - second, (room + tf.cast(first > second, tf.int32)) // 2)}
    limits["B"] = room - tf.minimum(first, limits["A"])
    ids = [
        sequences[x["seq"]][: limits[x["seq"]]] if "seq" in x else tf.constant(x["ids"])
        for x in template
    ]
    types = [
        tf.fill(tf.shape(x), part.get("type_id", 0)) for x, part in zip(ids, template, strict=True)
    ]
    return tf.concat(ids, 0), tf.concat(types, 0)


def _make_encoder(definition: str, config: Mapping[str, Any]) -> Encoder:
    model, normalizer, splitter = (
        config[x] or {} for x in ("model", "normalizer", "pre_tokenizer")
    )
    kinds = model["type"], normalizer.get("type"), splitter.get("type")
    if kinds == ("WordPiece", "BertNormalizer", "BertPreTokenizer"):
        return lambda text: _wordpiece(_split_like_bert(text, definition), model)
    pattern = splitter.get("pattern", {}).get("Regex", {}).get("pattern")
    if kinds == ("BPE", None, "Split") and model.get("byte_level") and pattern == _GPT2_WORDS:
        return lambda text: _byte_pairs(_split_like_gpt2(text), model)
    raise ConfigError(
        f"An export cannot repeat this {model['type']} tokenizer, only BERT's and RoBERTa's kinds. "
        "Use `muster predict`."
    )


def _around_added_tokens(config: Mapping[str, Any], encoder: Encoder) -> Encoder:
    """Tokens such as [SEP] are matched first, and the text between them is encoded apart."""
    if not (added := sorted(config["added_tokens"], key=lambda x: -len(x["content"]))):
        return encoder
    spaces = f"[{_SPACE}]*"
    patterns = (
        spaces * x["lstrip"] + re.escape(x["content"]) + spaces * x["rstrip"] for x in added
    )
    pattern, ids = "|".join(patterns), {x["content"]: x["id"] for x in added}

    def encode_text(text: tf.Tensor) -> tf.Tensor:
        parts = _split(tf.strings.regex_replace(text, pattern, f"{_CUT}\\0{_CUT}"))
        known = _look_up(ids, tf.strings.regex_replace(parts, f"^{spaces}|{spaces}$", ""))

        def append(i: tf.Tensor, so_far: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            own = tf.cond(known[i] >= 0, lambda: known[i][None], lambda: encoder(parts[i]))
            return i + 1, tf.concat([so_far, own], 0)

        start, shapes = (0, tf.zeros([0], tf.int32)), (tf.TensorShape([]), tf.TensorShape([None]))
        return tf.while_loop(lambda i, _: i < tf.size(parts), append, start, shapes)[1]

    return encode_text


def _split_like_bert(text: tf.Tensor, definition: str) -> tf.Tensor:
    starts, replacements = _probe_characters(definition)
    rows = tf.searchsorted(starts, tf.strings.unicode_decode(text, "UTF-8"), "right") - 1
    return _split(tf.strings.reduce_join(tf.gather(replacements, rows)))


@lru_cache(2)
def _probe_characters(definition: str) -> tuple[list[int], list[str]]:
    """Asks the tokenizer what each character becomes. Returns runs of equal answers.

    TensorFlow has no Unicode normalisation, and the library's tables are not Python's.
    """
    config = json.loads(definition)
    prefix, vocabulary = config["model"]["continuing_subword_prefix"], config["model"]["vocab"]
    alphabet = sorted({"0", _UNKNOWN, *"".join(vocabulary)})
    tokens = [*alphabet, *(prefix + letter for letter in alphabet)]
    config["model"] |= {"vocab": {x: i for i, x in enumerate(tokens)}, "unk_token": _UNKNOWN}
    speller = json.dumps(config | {"added_tokens": [], "post_processor": None})
    spellings = [*(_CUT + letter for letter in alphabet), *alphabet]
    points = [x for x in range(sys.maxunicode + 1) if not 0xD800 <= x < 0xE000]
    starts, replacements = list[int](), list[str]()
    for point, found in zip(points, encode(speller, [f"0{chr(x)}0" for x in points]), strict=True):
        ids = found.ids
        new = "".join([spellings[x] for x in ids])[2:-1] if ids[1:] else _UNKNOWN
        if replacements[-1:] != [new]:
            starts.append(point)
            replacements.append(new)
    return starts, replacements


def _wordpiece(words: tf.Tensor, model: Mapping[str, Any]) -> tf.Tensor:
    """Takes the longest known piece off every word at once, until all are used up."""
    vocabulary = model["vocab"]
    lengths = tf.range(1, max(len(token.encode()) for token in vocabulary) + 1)
    sizes, tiled = tf.strings.length(words), tf.repeat(words[:, None], tf.size(lengths), 1)
    is_long = tf.strings.length(words, "UTF8_CHAR") > (
        model["max_input_chars_per_word"] or tf.int32.max
    )

    def take(done: tf.Tensor, failed: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, ...]:
        zeros, is_open = tf.zeros(tf.shape(tiled), tf.int32), (done < sizes) & ~failed
        pieces = tf.strings.substr(tiled, zeros + done[:, None], zeros + lengths)
        found = _look_up(
            vocabulary, tf.where(done[:, None] > 0, model["continuing_subword_prefix"], "") + pieces
        )
        fits = (found >= 0) & (done[:, None] + lengths <= sizes[:, None]) & is_open[:, None]
        longest = tf.reduce_max(tf.where(fits, lengths, 0), 1)
        column = tf.reduce_max(tf.where(lengths == longest[:, None], found, -1), 1, keepdims=True)
        return done + longest, failed | (is_open & (longest == 0)), tf.concat([ids, column], 1)

    _, failed, ids = tf.while_loop(
        lambda done, failed, _: tf.reduce_any((done < sizes) & ~failed),
        take,
        (tf.zeros_like(sizes), is_long, tf.zeros([tf.size(words), 0], tf.int32)),
        (tf.TensorShape([None]), tf.TensorShape([None]), tf.TensorShape([None, None])),
    )
    unknown = tf.where(failed, vocabulary[model["unk_token"]], -1)[:, None]
    flat = tf.reshape(tf.concat([unknown, tf.where(failed[:, None], -1, ids)], 1), [-1])
    return tf.boolean_mask(flat, flat >= 0)


def _split_like_gpt2(text: tf.Tensor) -> tf.Tensor:
    """RE2 cannot look ahead, so a run of spaces is first cut before its last one."""
    text = tf.strings.regex_replace(text, f"[{_SPACE}][^{_SPACE}]", f"{_CUT}\\0")
    other = rf"[^{_SPACE}{_CUT}\p{{L}}\p{{N}}]"
    words = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?{other}+|[{_SPACE}]+"
    return _split(tf.strings.regex_replace(text, words, f"\\0{_CUT}"))


def _byte_pairs(words: tf.Tensor, model: Mapping[str, Any]) -> tf.Tensor:
    """Merges the pair of the best rank in every word at once, until none is left."""
    vocabulary, merges = model["vocab"], model["merges"]
    ranks = {f"{vocabulary[a]} {vocabulary[b]}": rank for rank, (a, b) in enumerate(merges)}
    merged = tf.constant([vocabulary[a + b] for a, b in merges])
    # The vocabulary spells a byte as itself if that is visible, and else by a letter from U+0100.
    hidden = [x for x in range(256) if x <= 32 or 127 <= x <= 160 or x == 173]
    letters = [chr(256 + hidden.index(x) if x in hidden else x) for x in range(256)]
    content = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(words), tf.uint8), tf.int32)
    ids = tf.gather([vocabulary.get(letter, 0) for letter in letters], content)

    def merge(ids: tf.Tensor, owners: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
        names, places = tf.strings.as_string(ids), tf.range(tf.size(ids))
        rank = _look_up(ranks, names + " " + tf.concat([names[1:], [""]], 0))
        can_merge = (rank >= 0) & (owners == tf.concat([owners[1:], [-1]], 0))
        order = tf.cast(rank, tf.int64) * 2**31 + tf.cast(places, tf.int64)
        order = tf.where(can_merge, order, tf.int64.max)
        is_best = can_merge & (order == tf.gather(tf.math.segment_min(order, owners), owners))
        ids = tf.where(is_best, tf.gather(merged, tf.maximum(rank, 0)), ids)
        is_kept = tf.concat([[True], ~is_best[:-1]], 0)
        return ids[is_kept], owners[is_kept], tf.reduce_any(is_best)

    start = ids, tf.repeat(tf.range(tf.size(words)), tf.strings.length(words)), tf.size(ids) > 0
    shapes = tf.TensorShape([None]), tf.TensorShape([None]), tf.TensorShape([])
    return tf.while_loop(lambda *state: state[2], merge, start, shapes)[0]


def _split(text: tf.Tensor) -> tf.Tensor:
    parts = tf.strings.split(text, _CUT)
    return tf.boolean_mask(parts, parts != "")


def _look_up(table: Mapping[str, int], keys: tf.Tensor) -> tf.Tensor:
    """Returns each key's value, or -1. Sorted hashes need no table to initialise."""
    with tf.init_scope():
        hashes = tf.strings.to_hash_bucket_fast(list(table), tf.int64.max).numpy()
    order, flat = np.argsort(hashes), tf.reshape(keys, [-1])
    wanted = tf.strings.to_hash_bucket_fast(flat, tf.int64.max)
    known, values = tf.constant(hashes[order]), np.array(list(table.values()), np.int32)[order]
    rows = tf.minimum(tf.searchsorted(known, wanted), len(table) - 1)
    found = tf.where(tf.gather(known, rows) == wanted, tf.gather(values, rows), -1)
    return tf.reshape(found, tf.shape(keys))
