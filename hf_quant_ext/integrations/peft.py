"""What PEFT needs to treat a quantized model as it does a float one."""

import copy
import functools
from pathlib import Path
from typing import Any

from ..finetune import history
from ..nn.linear import PackedMatrix
from .adapter_loading import check_adapters
from .transformers.counting import uncounted


def adapt_model(model_class: type[Any]) -> None:
    count_packed(model_class)
    check_adapters(model_class)
    stock = model_class.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, save_directory, *args, **kwargs)
        history.note_base_of_adapters(self, Path(save_directory), self.peft_config)

    model_class.save_pretrained = save_pretrained


def count_packed(model_class: type[Any]) -> None:
    """Its share of trainable parameters counts packed weights as the float model does."""
    stock = model_class.get_nb_trainable_parameters

    @functools.wraps(stock)
    def get_nb_trainable_parameters(self: Any) -> tuple[int, int]:
        trainable, everything = stock(self)
        return trainable, everything + uncounted(self)

    model_class.get_nb_trainable_parameters = get_nb_trainable_parameters


def train_float_copies(wrapper_class: type[Any]) -> None:
    """`modules_to_save` trains a copy of a module, and codes take no gradient."""
    stock = wrapper_class.update

    @functools.wraps(stock)
    def update(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        is_new = adapter_name not in self.modules_to_save and not (args or kwargs.get("tied_module"))
        if is_new and any(isinstance(module, PackedMatrix) for module in self.original_module.modules()):
            self.modules_to_save[adapter_name] = copied = copy.deepcopy(self.original_module)
            for module in copied.modules():
                if isinstance(module, PackedMatrix):
                    module.take_change(module.dense())
        return stock(self, adapter_name, *args, **kwargs)

    wrapper_class.update = update
