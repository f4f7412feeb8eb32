"""ResNet's convolution of one-cell maps as a matrix product."""

import itertools

import numpy as np
import pytest

from muster import keras, tf
from muster.models.backbones import resnet


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (7, 2)])
def test_small_maps_are_convolved_as_pytorch_pads_them(kernel, stride):
    rng = np.random.default_rng(0)
    for height, width in itertools.product((1, 2, 3), repeat=2):
        inputs = keras.Input((height, width, 3))
        model = keras.Model(inputs, resnet._conv_norm(inputs, 4, kernel, stride, "conv", "norm"))
        conv = model.get_layer("backbone/conv")
        x = tf.constant(rng.normal(size=(2, height, width, 3)), tf.float32)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            actual = keras.Model(inputs, conv.output)(x)
            padded = tf.pad(x, [[0, 0], *[[kernel // 2] * 2] * 2, [0, 0]])
            expected = tf.nn.conv2d(padded, conv.kernel, stride, "VALID")
            squares = [tf.reduce_sum(y**2) for y in (actual, expected)]
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, atol=1e-5)
        for pair in zip(*(tape.gradient(y, [x, conv.kernel]) for y in squares), strict=True):
            np.testing.assert_allclose(*pair, atol=1e-4)
