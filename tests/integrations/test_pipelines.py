import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import CLIPImageProcessor, LlavaProcessor, PreTrainedTokenizerFast, pipeline

import tiny
from hf_quant_ext import HqqExtConfig

TEMPLATE = "{% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}w8"
IMAGES = [
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(20, 24, 3), dtype=np.uint8)) for seed in range(2)
]
GREEDY = {"max_new_tokens": 4, "do_sample": False}


def tokenizer():
    words = Tokenizer(models.WordLevel({"<image>" if n == tiny.IMAGE_TOKEN else f"w{n}": n for n in range(256)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, additional_special_tokens=["<image>"])


@pytest.fixture
def processor():
    images = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    return LlavaProcessor(images, tokenizer(), 8, "default", TEMPLATE, num_additional_image_tokens=1)


def test_image_to_text(processor, tmp_path):
    model = tiny.load(HqqExtConfig(), "llava")
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)

    def expected(image):
        inputs = processor(images=image, text="<image> w20 w21 w8", return_tensors="pt")
        return [
            {"generated_text": processor.decode(model.generate(**inputs, **GREEDY)[0, -4:], skip_special_tokens=True)}
        ]

    pipe = pipeline("image-to-text", model=str(tmp_path), device="cpu")
    IMAGES[1].save(tmp_path / "picture.png")
    assert pipe(IMAGES[0], prompt="w20 w21", generate_kwargs=GREEDY) == expected(IMAGES[0])
    assert pipe(str(tmp_path / "picture.png"), prompt="<image> w20 w21 w8", **GREEDY) == expected(IMAGES[1])
    assert pipe(IMAGES, prompt="w20 w21", batch_size=2, generate_kwargs=GREEDY) == [expected(image) for image in IMAGES]
    assert len(pipe(IMAGES[0], max_new_tokens=2)[0]["generated_text"].split()) == 2
    stock = pipeline("image-text-to-text", model=str(tmp_path), device="cpu")
    assert type(stock).__name__ == "ImageTextToTextPipeline"
    answer = stock(IMAGES[0], text="<image> w20 w21 w8", generate_kwargs=GREEDY)[0]["generated_text"]
    assert answer.endswith(expected(IMAGES[0])[0]["generated_text"])


def test_a_folder_without_a_processor_says_so(tmp_path):
    tiny.load(HqqExtConfig(), "llava").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="No processor was found"):
        pipeline("image-to-text", model=str(tmp_path), device="cpu")(IMAGES[0])


@pytest.mark.parametrize(("task", "family"), [("image-to-text", "llava"), ("text-generation", "llama")])
def test_a_pipeline_quantizes_through_model_kwargs(task, family, processor, tmp_path):
    processor.save_pretrained(tiny.edited(tiny.source(family), tmp_path))
    given = {"tokenizer": tokenizer()} if family == "llama" else {}
    pipe = pipeline(
        task, model=str(tmp_path), model_kwargs={"quantization_config": HqqExtConfig()}, device="cpu", **given
    )
    assert len(tiny.schemes(pipe.model)) == 14
    assert pipe("w20 w21" if family == "llama" else IMAGES[0], **GREEDY)[0]["generated_text"]
