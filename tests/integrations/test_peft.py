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


def test_an_adapter_that_meets_folded_scales_warns(tmp_path):
    get_peft_model(tiny.load(), LoraConfig(r=4, target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    data = {"calibration_data": tiny.token_ids(16, 64)}
    tiny.load(W8A8ExtConfig(**data)).save_pretrained(tmp_path / "folded")
    for attach in (PeftModel.from_pretrained, lambda model, path: model.load_adapter(path)):
        with pytest.warns(UserWarning, match="fold_scales=False"):
            attach(tiny.load(folder=tmp_path / "folded"), tmp_path / "adapter")
    for config in (W8A8ExtConfig(**data, fold_scales=False), Fp8ExtConfig(**data)):
        model = tiny.load(config)
        with tiny.no_warnings():
            PeftModel.from_pretrained(model, tmp_path / "adapter")
