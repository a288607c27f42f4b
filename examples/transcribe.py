"""Transcribe speech with a 4-bit Whisper decoder: python transcribe.py SPEECH.wav (16-bit PCM)."""

import sys
import wave

import numpy as np
from transformers import pipeline

from hf_quant_ext import HqqExtConfig

with wave.open(sys.argv[1]) as file:
    samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).reshape(-1, file.getnchannels()).mean(1)
    times = np.arange(0, len(samples), file.getframerate() / 16_000)
audio = np.interp(times, np.arange(len(samples)), samples / 32768).astype(np.float32)

listen = pipeline(
    "automatic-speech-recognition", "openai/whisper-tiny", model_kwargs={"quantization_config": HqqExtConfig()}
)
print(listen(audio)["text"])
