"""Save a vision-language model at 4 bits and describe a picture: python describe_image.py [IMAGE]

Needs pillow and torchvision, the `vision` extra.
"""

import sys

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

from hf_quant_ext import HqqExtConfig

NAME, OUT = "HuggingFaceTB/SmolVLM-256M-Instruct", "out/smolvlm"

# One tile a picture keeps this quick on a CPU.
AutoProcessor.from_pretrained(NAME, do_image_splitting=False).save_pretrained(OUT)
# The default calibrates on text alone. To calibrate on pictures, pass a folder of them as calibration_data.
AutoModelForImageTextToText.from_pretrained(NAME, quantization_config=HqqExtConfig()).save_pretrained(OUT)

if len(sys.argv) > 1:
    image = Image.open(sys.argv[1])
else:
    image = Image.new("RGB", (384, 384), "white")
    ImageDraw.Draw(image).ellipse((64, 64, 320, 320), fill="red")

describe = pipeline("image-to-text", model=OUT)
print(describe(image, prompt="Describe this picture.", generate_kwargs={"max_new_tokens": 30}))
