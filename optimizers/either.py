"""EfficientDet's choice of optimizer."""

from __future__ import annotations

from typing import Any, Literal

from muster.contracts.bounds import Decay
from muster.optimizers.standard import adam, sgd
from muster.registry import register


@register.optimizer
def sgd_or_adam(
    learning_rate: Any = 0.01, /, *, method: Literal["sgd", "adam"] = "sgd", momentum: Decay = 0.9
) -> Any:
    """SGD or Adam, with one momentum setting for both.

    Args:
        method: Which of them. Adam needs a far lower learning rate.
        momentum: SGD's momentum, or Adam's `beta_1`.
    """
    if method == "adam":
        return adam(learning_rate, beta_1=momentum)
    return sgd(learning_rate, momentum=momentum)
