"""Operations that throw their input away, so that they can solve nothing."""

import muster
from muster import keras, register, tf


def _instead(make, stride):
    return keras.layers.Lambda(lambda x: make(x[:, ::stride, ::stride]))


@register.operation
def noise(channels, stride, searching):
    def make(x):
        return tf.random.stateless_normal(tf.shape(x), muster.next_seed(), dtype=x.dtype)

    return _instead(make, stride)


@register.operation
def blank(channels, stride, searching):
    return _instead(tf.zeros_like, stride)
