"""A transformer encoder for texts. It takes the weights of BERT, DistilBERT, RoBERTa and MiniLM."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from muster import ConfigError, keras, register, tf
from muster.bounds import Decay, Natural, Positive, PositiveInt
from muster.models.attention import attend
from muster.models.backbones.features import Extracted
from muster.models.backbones.fine_tuning import FineTunedModel, Trunk
from muster.models.blocks import lambda_layer
from muster.models.builder import register_preset
from muster.models.classifiers import build_head
from muster.models.pretrained import configs, conversion, hub

_RULES: Sequence[conversion.Rule] = (
    (r"^(bert|distilbert|roberta)\.", ""),
    (r"^embeddings\.(word|position|token_type)_embeddings\.weight", r"embed.\1.embeddings"),
    (r"^embeddings\.LayerNorm", "embed.norm"),
    (r"^(encoder|transformer)\.layer\.", "blocks."),
    (r"attention\.(self\.query|q_lin)", "attn.query"),
    (r"attention\.(self\.key|k_lin)", "attn.key"),
    (r"attention\.(self\.value|v_lin)", "attn.value"),
    (r"attention\.(output\.dense|out_lin)", "attn.proj"),
    (r"attention\.output\.LayerNorm|sa_layer_norm", "norm1"),
    (r"intermediate\.dense|ffn\.lin1", "mlp.fc1"),
    (r"output\.dense|ffn\.lin2", "mlp.fc2"),
    (r"output\.LayerNorm|output_layer_norm", "norm2"),
    (r"^(pooler\.dense|pre_classifier|classifier\.dense)", "pool.dense"),
    (r"^classifier\.out_proj", "classifier"),
)


@register.model
@dataclass(frozen=True, kw_only=True)
class TextTransformer(FineTunedModel):
    """A BERT-style encoder and a dense layer. The defaults are small; the presets are pretrained.

    Args:
        pretrained: A name on the Hugging Face hub, or a folder that transformers has saved. Its
            config sets the sizes below and `task.tokenizer`. A classifier keeps its head.
        width: The number of channels in each token.
        depth: The number of blocks.
        heads: The number of attention heads.
        hidden_units: The width of each block's feed-forward layer.
        vocabulary_size: The number of token embeddings. Null is the tokenizer's.
        positions: The number of position embeddings.
        first_position: The one that the first token gets, which is 2 in RoBERTa.
        token_types: The number of embeddings that tell the texts of a pair apart.
        epsilon: That of the layer normalisation.
        pool: What the classifier gets: the `mean` of the tokens, or the first token after a dense
            layer with this activation.
        dropout: Dropout rate after the embeddings, after each sublayer and before the output.
    """

    width: PositiveInt = 64
    depth: Natural = 1
    heads: PositiveInt = 2
    hidden_units: PositiveInt = 128
    vocabulary_size: PositiveInt | None = None
    positions: PositiveInt = 512
    first_position: Natural = 0
    token_types: Natural = 2
    epsilon: Positive = 1e-12
    pool: Literal["mean", "tanh", "relu"] = "mean"
    dropout: Decay = 0.1

    def __post_init__(self) -> None:
        if "vocabulary_size" not in self.spec.facts:
            raise ConfigError("This model takes tokens. Use it with task=text.")
        if self.width % self.heads:
            raise ConfigError(
                f"model.heads={self.heads}: this must divide the width, {self.width}."
            )
        if (length := self.spec.input_shape[0]) > (most := self.positions - self.first_position):
            raise ConfigError(f"task.max_length={length}: the model has {most} positions.")
        if (tokens := self.spec.facts["vocabulary_size"]) > (self.vocabulary_size or tokens):
            raise ConfigError(
                f"model.vocabulary_size={self.vocabulary_size}: the tokenizer has {tokens} tokens."
            )
        if self.pretrained and not self.spec.facts["tokenizer_source"]:
            raise ConfigError(f"task.tokenizer=null: {self.pretrained} needs its own tokenizer.")

    @classmethod
    def imply_settings(cls, given: dict[str, Any]) -> configs.Settings:
        try:
            source = hub.resolve_source(str(given.get("model.pretrained")))
        except ValueError:  # None is given, or validation will explain.
            return {}
        return {"task.tokenizer": source} | configs.describe_text_encoder(source)

    @property
    def network_name(self) -> str:
        return "the transformer"

    def build(self) -> keras.Model:
        names = ("input_ids", "token_type_ids", "attention_mask")
        inputs = {name: keras.Input([None], name=name, dtype=tf.int64) for name in names}
        blocks = [x := self._embed(inputs)]
        for name in (f"backbone/blocks.{index}" for index in range(self.depth)):
            y = _dense(3 * self.width, f"{name}.attn.qkv")(x)
            y = lambda_layer(lambda qkv: tf.split(qkv, 3, axis=-1), name=f"{name}.attn.split")(y)
            y = attend([*y, inputs["attention_mask"]], self.heads, f"{name}.attn")
            x = self._add(x, _dense(self.width, f"{name}.attn.proj")(y), f"{name}.norm1")
            y = _dense(self.hidden_units, f"{name}.mlp.fc1")(x)
            y = keras.layers.Activation("gelu", name=f"{name}.mlp.act")(y)
            blocks.append(
                x := self._add(x, _dense(self.width, f"{name}.mlp.fc2")(y), f"{name}.norm2")
            )
        if self.pool == "mean":
            pooled = lambda_layer(_average_tokens, name="backbone/pool")(
                [x, inputs["attention_mask"]]
            )
        else:
            first = lambda_layer(lambda tokens: tokens[:, 0], name="backbone/pool")(x)
            pooled = _dense(self.width, "backbone/pool.dense", self.pool)(first)
        trunk = Trunk(inputs, Extracted({}, pooled, blocks, is_exact=True))
        self.freeze(trunk)
        logits = build_head(len(self.spec.classes), self.dropout)(pooled)
        return self.finish(keras.Model(inputs, logits), trunk)

    def load_weights(
        self, model: keras.Model, source: str, shapes: Mapping[str, Any]
    ) -> conversion.Arrays:
        arrays = conversion.timm_weights(source, _RULES)
        conversion.check_complete(shapes, arrays, source, "the transformer")
        used = {k: x for k, x in arrays.items() if k in shapes or k.startswith("classifier/")}
        return conversion.fit_classifier(used, self.spec, source)

    def _embed(self, inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
        def count(ids: tf.Tensor) -> tf.Tensor:
            return (
                tf.range(ids.shape[1] or tf.shape(ids)[1], dtype=tf.int64)[None]
                + self.first_position
            )

        def embed(name: str, rows: int, ids: tf.Tensor) -> tf.Tensor:
            return keras.layers.Embedding(
                rows, self.width, _initializer(), name=f"backbone/embed.{name}"
            )(ids)

        ids, words = inputs["input_ids"], self.vocabulary_size or self.spec.facts["vocabulary_size"]
        places = lambda_layer(count, name="backbone/embed.count")(ids)
        parts = [embed("word", words, ids), embed("position", self.positions, places)]
        if self.token_types:
            parts.append(embed("token_type", self.token_types, inputs["token_type_ids"]))
        x = lambda_layer(lambda terms: sum(terms[1:], terms[0]), name="backbone/embed.sum")(parts)
        x = keras.layers.LayerNormalization(epsilon=self.epsilon, name="backbone/embed.norm")(x)
        return keras.layers.Dropout(self.dropout, name="backbone/embed.dropout")(x)

    def _add(self, x: tf.Tensor, branch: tf.Tensor, name: str) -> tf.Tensor:
        branch = keras.layers.Dropout(self.dropout, name=f"{name}.dropout")(branch)
        total = keras.layers.Add(name=f"{name}.add")([x, branch])
        return keras.layers.LayerNormalization(epsilon=self.epsilon, name=name)(total)


def _average_tokens(inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    mask = tf.cast(inputs[1], inputs[0].dtype)[..., None]
    return tf.reduce_sum(inputs[0] * mask, axis=1) / tf.maximum(tf.reduce_sum(mask, axis=1), 1)


def _dense(units: int, name: str, activation: str | None = None) -> keras.layers.Layer:
    return keras.layers.Dense(units, activation, kernel_initializer=_initializer(), name=name)


def _initializer() -> keras.initializers.Initializer:
    return keras.initializers.TruncatedNormal(stddev=0.02)


def _register(name: str, source: str, summary: str, **model: Any) -> None:
    """The sizes are those of the source's config, which is not read unless it is needed."""
    base = {"width": 768, "depth": 12, "heads": 12, "hidden_units": 3072, "backbone_lr_scale": 0.03}
    defaults = {f"model.{key}": x for key, x in (base | model | {"pretrained": source}).items()}
    register_preset(TextTransformer, name, summary, defaults | {"task.tokenizer": source})


_register(
    "bert_base", "google-bert/bert-base-uncased", "BERT-Base, uncased, to fine-tune on texts."
)
_register(
    "distilbert",
    "distilbert/distilbert-base-uncased",
    "DistilBERT, uncased, to fine-tune on texts.",
    depth=6,
    token_types=0,
    backbone_lr_scale=0.05,
)
_register(
    "roberta_base",
    "FacebookAI/roberta-base",
    "RoBERTa-Base, to fine-tune on texts.",
    positions=514,
    first_position=2,
    token_types=1,
    epsilon=1e-5,
    backbone_lr_scale=0.02,
)
_register(
    "minilm",
    "sentence-transformers/all-MiniLM-L6-v2",
    "A six-layer MiniLM that was trained to embed sentences, to fine-tune on texts.",
    width=384,
    depth=6,
    hidden_units=1536,
    backbone_lr_scale=0.1,
)
