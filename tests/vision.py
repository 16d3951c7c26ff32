"""A tiny vision-language model, with its processor."""

import numpy as np
import pytest
import transformers
from models import randomize
from tokenizer import tiny_tokenizer

Image = pytest.importorskip("PIL.Image")

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 24, 3), dtype=np.uint8))
# As LLaVA's does, it passes over a content that is not a list.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]"
    "{% for x in m.content | selectattr('type', 'equalto', 'image') %}<image>{% endfor %}"
    "{% for x in m.content | selectattr('type', 'equalto', 'text') %}{{ x.text }}{% endfor %}{% endfor %}"
)


def llava_processor():
    tokenizer = tiny_tokenizer(chat=False)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    settings = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(images, tokenizer, patch_size=8, chat_template=TEMPLATE, **settings)


def llava(width=16):
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes)
    text = transformers.LlamaConfig(vocab_size=102, **sizes)
    settings = {"image_token_index": 101, "vision_feature_layer": -1}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, **settings)
    return randomize(transformers.LlavaForConditionalGeneration(config).eval())
