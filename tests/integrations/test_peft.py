"""PEFT as people use it, over a quantized base."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import Trainer, TrainingArguments

import tiny
from hf_quant_ext import Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig

IDS = tiny.token_ids(4, 16)
pytestmark = pytest.mark.filterwarnings("ignore:A quantized layer's weight was changed")


def loss(model):
    return model(IDS, labels=IDS).loss


def train(model):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    for _ in range(5):
        loss(model.train()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


@pytest.mark.parametrize("prepared", [False, True], ids=["bfloat16", "prepared"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=["lora", "dora", "pissa", "olora", "head"],
)
def test_it_starts_level_learns_and_merges(options, prepared):
    base = tiny.load(HqqExtConfig(lm_head_bits=8), dtype=torch.bfloat16)
    base = prepare_model_for_kbit_training(base) if prepared else base
    untuned, loss_before = tiny.output(base), loss(base)
    model = get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj", "down_proj"], **options))
    assert tiny.distance(tiny.output(model), untuned) < 0.03
    train(model)
    learned = tiny.output(model)
    assert loss(model) < loss_before and tiny.distance(learned, untuned) > 0.1
    assert tiny.distance(tiny.output(model.merge_and_unload()), learned) < 0.03


def test_trainer_resumes_to_the_same_adapter(tmp_path):
    def trained(resume):
        torch.manual_seed(0)
        model = get_peft_model(tiny.load(HqqExtConfig()), LoraConfig(r=4, target_modules="all-linear"))
        settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "per_device_train_batch_size": 2}
        arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True, **settings)
        Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train(resume)
        return model.eval()

    whole, resumed = trained(None), trained(str(tmp_path / "checkpoint-2"))
    assert tiny.distance(tiny.output(whole), tiny.output(tiny.load(HqqExtConfig()))) > 0.1
    assert tiny.same_tensors(resumed.state_dict(), whole.state_dict())


LOADERS = [PeftModel.from_pretrained, lambda model, path: model.load_adapter(path)]
DATA = {"calibration_data": tiny.token_ids(16, 64)}


def save_adapter(model, folder):
    get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"])).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("attach", LOADERS, ids=["peft", "transformers"])
def test_a_float_models_adapter_is_refused_over_folded_scales(attach, tmp_path):
    adapter = save_adapter(tiny.load(), tmp_path / "adapter")
    folded = tiny.load(W8A8ExtConfig(**DATA))
    for model in (tiny.reload(folded, tmp_path / "folded"), folded):
        with pytest.raises(ValueError, match="fold_scales=False"):
            attach(model, adapter)
    for config in (W8A8ExtConfig(**DATA, fold_scales=False), Fp8ExtConfig(**DATA)):
        attach(tiny.load(config), adapter)


@pytest.mark.parametrize("attach", LOADERS, ids=["peft", "transformers"])
def test_an_adapter_from_over_folded_scales_fits_only_there(attach, tmp_path):
    tiny.load(W8A8ExtConfig(**DATA)).save_pretrained(folded := tmp_path / "folded")
    adapter = save_adapter(tiny.load(folder=folded), tmp_path / "adapter")
    attach(tiny.load(W8A8ExtConfig(**DATA)), adapter)
    with pytest.raises(ValueError, match="fits only that"):
        attach(tiny.load(), adapter)
    (adapter / "hf_quant_ext.json").unlink()  # as if it had been trained without our import
    attach(tiny.load(folder=folded), adapter)
