"""Float models and tokenizers, from a hub id or a folder. No code of theirs is run."""

import os
from typing import Any

import torch
from torch import nn

from qcompile.errors import QCompileError

_LISTED = 3


def load_pretrained(source: str | os.PathLike[str], dtype: torch.dtype | str = "auto") -> nn.Module:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    source = os.path.expanduser(source)
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        refuse_quantized(config, source)
        named = [getattr(transformers, name, None) for name in config.architectures or ()]
        classes = [cls for cls in named if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)]
        is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        cls: Any = classes[0] if classes else transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        model, loading = cls.from_pretrained(source, dtype=dtype, trust_remote_code=False, output_loading_info=True)
    except QCompileError:
        raise
    except Exception as error:  # the hub client, safetensors and transformers each raise their own kinds
        cause = str(error).strip().partition("\n")[0]
        raise QCompileError(
            f"The model {source!r} cannot be loaded: {cause:.300} Give a Hugging Face Hub id, or a folder "
            "with its config.json and weights."
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise QCompileError(
            f"The checkpoint {source!r} lacks {len(missing)} tensors, such as {', '.join(missing[:_LISTED])}, which "
            "would be random. Download or save it again."
        )
    return model


def refuse_quantized(config: Any, source: str) -> None:
    if getattr(config, "quantization_config", None):
        raise QCompileError(
            f"{source} is already quantized by another tool. Give the float model that it was made from."
        )


def tokenizer_of(model: nn.Module) -> Any:
    """The tokenizer that was saved beside a transformers model, or `None`."""
    if not (source := getattr(model, "name_or_path", None)):
        return None
    import transformers

    try:
        # Without such a file, transformers builds a tokenizer with an empty vocabulary.
        files = ("tokenizer_config.json", "tokenizer.json")
        if not any(
            transformers.utils.cached_file(source, x, _raise_exceptions_for_missing_entries=False) for x in files
        ):
            return None
    except OSError:
        return None  # the folder has gone, or the name was never a hub id
    return load_tokenizer(source)


def load_tokenizer(source: str) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # tokenizers raises the base class itself
        cause = str(error).strip().partition("\n")[0]
        raise QCompileError(f"The tokenizer of {source!r} cannot be loaded: {cause:.300} Pass tokenizer=.") from error
