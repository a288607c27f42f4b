"""Brings back `pipeline("image-to-text")`, which transformers 5 removed."""

from typing import Any

from transformers.generation import GenerationConfig
from transformers.pipelines.base import Pipeline

from ...utils import compat

TASK = "image-to-text"
_DEFAULT_PROMPT = "Describe this image."


class ImageToTextPipeline(Pipeline):
    """`pipe(image, prompt=..., generate_kwargs={...})` gives `[{"generated_text": ...}]`.

    An image is a PIL image, a path or a URL, and a list of them gives a list of results. For a chat model a plain
    prompt is put into its template, and the answer is returned. For a captioning model the prompt starts the caption.
    """

    _load_processor = None
    _load_image_processor = None
    _load_tokenizer = None
    _load_feature_extractor = False
    _pipeline_calls_generate = True
    _default_generation_config = GenerationConfig(max_new_tokens=256)

    def __call__(self, inputs: Any = None, **kwargs: Any) -> Any:
        inputs = kwargs.pop("images", inputs)
        if inputs is None:
            raise ValueError(f"The {TASK} pipeline needs an image.")
        return super().__call__(inputs, **kwargs)

    def _sanitize_parameters(
        self,
        prompt: str | None = None,
        generate_kwargs: dict[str, Any] | None = None,
        timeout: float | None = None,
        **generation: Any,
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        if not isinstance(prompt, str | None):
            raise ValueError(f"prompt must be one string, not {type(prompt).__name__}")
        if twice := generation.keys() & (generate_kwargs or {}).keys():
            raise ValueError(f"{min(twice)!r} is given twice, once directly and once in generate_kwargs")
        given = {"prompt": prompt, "timeout": timeout}
        return {k: v for k, v in given.items() if v is not None}, generation | (generate_kwargs or {}), {}

    def _parts(self) -> tuple[Any, Any]:
        """The processor, if there is a true one, and the tokenizer."""
        processor = self.processor if hasattr(self.processor, "image_processor") else None
        tokenizer = getattr(processor, "tokenizer", None) or self.tokenizer
        if tokenizer is None or (processor is None and self.image_processor is None):
            raise ValueError(
                "No processor was found beside this model. Save one there with "
                "AutoProcessor.from_pretrained(base_model).save_pretrained(folder), or pass processor=."
            )
        return processor, tokenizer

    def preprocess(self, image: Any, prompt: str | None = None, timeout: float | None = None) -> Any:
        from transformers.image_utils import load_image

        (processor, _), image = self._parts(), load_image(image, timeout=timeout)
        marker = str(getattr(processor, "image_token", None) or "\0")
        if processor is None:
            if prompt is not None:
                raise ValueError(f"{type(self.model).__name__} takes no prompt")
            inputs = self.image_processor(images=image, return_tensors="pt")
        elif getattr(processor, "chat_template", None) and marker not in (prompt or ""):
            content = [{"type": "image", "image": image}, {"type": "text", "text": prompt or _DEFAULT_PROMPT}]
            inputs = processor.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        else:
            inputs = processor(images=image, text=prompt, return_tensors="pt")
        return dict(inputs.to(self.dtype))

    def _forward(self, inputs: dict[str, Any], **generate_kwargs: Any) -> dict[str, Any]:
        if prepare := getattr(self, compat.GENERATE_ARGUMENTS, None):
            generate_kwargs = prepare(generate_kwargs, return_dict_in_generate=False)
        else:
            generate_kwargs = {"generation_config": self.generation_config, **generate_kwargs}
        tokens, prompt = self.model.generate(**inputs, **generate_kwargs), inputs.get("input_ids")
        chats = getattr(self.processor, "chat_template", None) and not self.model.config.is_encoder_decoder
        if chats and prompt is not None:
            tokens = tokens[:, prompt.shape[1] :]
        return {"tokens": tokens}

    def postprocess(self, outputs: dict[str, Any]) -> list[dict[str, str]]:
        texts = self._parts()[1].batch_decode(outputs["tokens"], skip_special_tokens=True)
        return [{"generated_text": text.strip()} for text in texts]

    def get_iterator(self, inputs: Any, num_workers: int, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        # Prompts are padded on the right and tiles differ in number, so images go through one at a time.
        return super().get_iterator(inputs, num_workers, 1, *args, **kwargs)


def register(pipelines: Any) -> None:
    from transformers import AutoModelForImageTextToText

    pipelines.PIPELINE_REGISTRY.register_pipeline(
        TASK, ImageToTextPipeline, AutoModelForImageTextToText, type="multimodal"
    )
    # Later releases send the old name on to "image-text-to-text", which takes no `prompt`.
    if redirect := getattr(pipelines, compat.REDIRECT_TASK, None):
        setattr(pipelines, compat.REDIRECT_TASK, lambda task: task if task == TASK else redirect(task))
