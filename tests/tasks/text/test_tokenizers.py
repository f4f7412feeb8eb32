"""The graph's token ids are those of the `tokenizers` library."""

import json

import numpy as np
import pytest

import muster
from muster import tf
from muster.tasks.common.tokens import graph, tokenizer

TEXTS = [
    "",
    "   ",
    "It's a charming, often-affecting journey... isn't it?!",
    "Crème BRÛLÉE à 3,50 € — İstanbul ΟΔΟΣ straße ǅ",
    "東京は晴れ 한국어 مرحبا 🙂👍🏽 \u200b\x00\ufffd\u00ad",
    "tabs\t\tand\n\nlines  \r\n  end  \u00a0x\u2003",
    "a [SEP] b[MASK]c <s> d  <mask> e</s>  <pad>",
    "x" * 120 + " aaaaaaa unaffable 1234567",
    " 's we'll '' \"quoted\" =SUM(A1)",
]


def assert_same_ids(definition, seed=0):
    rng = np.random.default_rng(seed)
    letters = list("".join(TEXTS)) + [chr(x) for x in rng.integers(32, 0x3100, 60)]
    texts = TEXTS + ["".join(rng.choice(letters, rng.integers(40))) for _ in range(60)]
    for count, length in ((1, 300), (2, 19)):
        specs = [tf.TensorSpec([], tf.string)] * count
        function = tf.function(
            lambda *x, n=length: graph.tokenize(definition, x, n),
            input_signature=specs,
            autograph=False,
        )
        for inputs in zip(*(texts, texts[::-1])[:count], strict=True):
            (expected,) = tokenizer.encode(
                definition, [inputs if inputs[1:] else inputs[0]], length
            )
            ids, types = (x.numpy().tolist() for x in function(*inputs))
            assert (ids, types) == (expected.ids, expected.type_ids), inputs


def test_a_learnt_vocabulary_keeps_words_that_recur_and_spells_out_the_rest():
    definition = tokenizer.learn(["The café, the cat", "the CAFE"])
    found = tokenizer.compile_tokenizer(definition).tokenize("The Café act? z")
    assert found == ["[CLS]", "the", "cafe", "a", "##c", "##t", "[UNK]", "[UNK]", "[SEP]"]


def test_a_learnt_vocabulary_in_the_graph():
    assert_same_ids(tokenizer.learn(TEXTS * 2))


def test_another_kind_of_tokenizer_is_refused_in_an_export():
    config = json.loads(tokenizer.learn(TEXTS)) | {"normalizer": {"type": "NFKC"}}
    with pytest.raises(muster.ConfigError, match="only BERT's and RoBERTa's"):
        graph.tokenize(json.dumps(config), [tf.constant("a")], 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", ["sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"]
)
def test_a_hub_tokenizer_in_the_graph(source):
    assert_same_ids(tokenizer.load(source))


@pytest.mark.slow
def test_a_plain_vocabulary_gives_the_ids_of_the_full_tokenizer():
    names = ("distilbert/distilbert-base-uncased" + x for x in ("", "-finetuned-sst-2-english"))
    full, plain = (
        tokenizer.encode(tokenizer.load(x), list(zip(TEXTS, TEXTS, strict=True))) for x in names
    )
    assert [x.ids for x in plain] == [x.ids for x in full]
