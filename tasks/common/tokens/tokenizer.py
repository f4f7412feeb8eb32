"""Loads or learns a tokenizer. A run keeps it as the text of its tokenizer.json."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from muster import ConfigError, DataError
from muster.data.io.text import read_text
from muster.models.pretrained import hub

_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_MAX_LEARNED_WORDS = 30_000


@lru_cache(4)
def compile_tokenizer(definition: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(definition).compile()


def encode(definition: str, inputs: Sequence[Any], max_length: int | None = None) -> list[Any]:
    """Returns an unpadded `Encoding` for each text or pair."""
    from tokenizers import Truncation

    options = {"padding": None, "truncation": max_length and Truncation(max_length)}
    tokenizer = compile_tokenizer(definition)
    if len(inputs) == 1:
        return [tokenizer.encode(inputs[0], **options)]
    return list(tokenizer.encode_batch(inputs, **options))


def load(source: str) -> str:
    """Returns the tokenizer of a hub model, of the weights on disk, or in a tokenizer.json."""
    from tokenizers import Tokenizer

    try:
        file = source if source.endswith(".json") else hub.find_file(source, "tokenizer.json")
        return str(Tokenizer.from_file(file).to_str())
    except Exception as error:  # The library raises plain ones.
        reason = str(error).partition("\n")[0].removeprefix(f"model.pretrained={source}: ")
    try:  # Older BERT models have only their vocabulary.
        words = read_text(hub.find_file(source, "vocab.txt")).removesuffix("\n").split("\n")
        return _build_wordpiece(words, hub.read_config(source, "tokenizer_config.json"))
    except (ConfigError, DataError):
        raise ConfigError(f"task.tokenizer={source}: found no tokenizer: {reason}") from None


def learn(texts: Iterable[str]) -> str:
    """Returns a WordPiece tokenizer of the words that recur. Others are spelled out."""
    counts = Counter[str]()
    for text in texts:
        letters = unicodedata.normalize("NFD", text).lower()
        if not letters.isascii():  # BERT's normalizer drops accents.
            letters = "".join(x for x in letters if unicodedata.category(x) != "Mn")
        counts.update(re.findall(r"[^\W_]+|\S", letters))
    alphabet = sorted({letter for word in counts for letter in word})
    common = sorted((-count, word) for word, count in counts.items() if count > 1 and word[1:])
    words = [word for _, word in common[:_MAX_LEARNED_WORDS]]
    return _build_wordpiece([*_SPECIAL, *alphabet, *(f"##{x}" for x in alphabet), *words], {})


def _build_wordpiece(words: Sequence[str], config: Mapping[str, Any]) -> str:
    """Builds BERT's tokenizer, with the options of transformers' tokenizer_config.json."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    ids = {word.rstrip("\r"): index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordPiece(ids, max_input_chars_per_word=100))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    end = {"ids": [ids["[SEP]"]]}
    single: list[Any] = [{"ids": [ids["[CLS]"]]}, {"seq": "A"}, end]
    pair = [*single, {"seq": "B", "type_id": 1}, {**end, "type_id": 1}]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair)
    tokenizer.add_special_tokens([name for name in _SPECIAL if name in ids])
    return str(tokenizer.to_str())
