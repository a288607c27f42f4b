"""Makes PEFT's share of trainable parameters count packed weights as the float model does."""

import functools
from typing import Any

from .transformers.counting import uncounted


def count_packed(model_class: type[Any]) -> None:
    stock = model_class.get_nb_trainable_parameters

    @functools.wraps(stock)
    def get_nb_trainable_parameters(self: Any) -> tuple[int, int]:
        trainable, everything = stock(self)
        return trainable, everything + uncounted(self)

    model_class.get_nb_trainable_parameters = get_nb_trainable_parameters
