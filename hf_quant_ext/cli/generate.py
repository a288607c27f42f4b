"""`generate`."""

from typing import Any

from transformers import TextStreamer
from transformers.utils import logging

from ..checkpoints import folders
from ..data.samples import takes_tokens
from ..formats import OUR_KEY
from ..utils.messages import printable
from .common import checked_device, tokenizer_of


class _Streamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text.replace("\r\n", "\n")), stream_end)


def run(
    name: str, prompt: str, max_new_tokens: int, temperature: float, raw: bool, device: str | None, trust: bool
) -> None:
    logging.disable_progress_bar()
    device, folder = checked_device(device), folders.find_folder(name)
    base = (folders.quantization_config(folder) or {}).get(OUR_KEY, {}).get("base_model")
    tokenizer = tokenizer_of([folder, base] if base else [folder], trust)
    model = folders.load(folder, trust, device_map=device)
    if not (model.can_generate() and takes_tokens(model)):
        raise ValueError(f"{type(model).__name__} does not answer text prompts")
    chat = bool(tokenizer.chat_template) and not raw
    if chat:
        # Templates for images take a list of parts, and pass over a plain string.
        content: Any = [{"type": "text", "text": prompt}] if hasattr(model.config, "vision_config") else prompt
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
    inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=not chat, verbose=False).to(model.device)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
    room = positions - inputs.input_ids.shape[1]
    if room < 1:
        raise ValueError(f"PROMPT has {inputs.input_ids.shape[1]} tokens, which fills this model's context")
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    model.generate(
        input_ids=inputs.input_ids,
        attention_mask=inputs.attention_mask,
        max_new_tokens=min(max_new_tokens, room),
        pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id,
        streamer=_Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        **sampling,
    )
