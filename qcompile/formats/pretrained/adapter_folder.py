"""Open a folder or a hub id that holds only an adapter: its base is opened, and PEFT puts the adapter on it."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from qcompile.errors import QCompileError, first_line, located_at, warn
from qcompile.formats.assets import read_json
from qcompile.formats.pretrained.lora import ADAPTER_CONFIG, PREFIX, adapter_tensors, keeps_its_base
from qcompile.formats.pretrained.merging import merged
from qcompile.formats.pretrained.source import OPENED, Source
from qcompile.formats.pretrained.streaming import stream
from qcompile.frontend.deferred import Deferred
from qcompile.frontend.state import memory_of, model_class, set_tensor, tensors_of
from qcompile.report import some
from qcompile.system.transformers_private import from_config

Shapes = Mapping[str, tuple[int, ...]]  # of an adapter's tensors, by the names that they would have in its base

_ADAPTERS = WeakKeyDictionary[nn.Module, Source]()
_TASKS = {  # PEFT's name for each, and transformers' table of its classes
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}


def is_adapter(source: Source) -> bool:
    return bool(source.fetch(ADAPTER_CONFIG)) and not source.fetch("config.json")


def adapter_of(model: nn.Module) -> Source | None:
    """The folder or hub id of the adapter that `open_adapter` made this model from."""
    return _ADAPTERS.get(model)


def open_adapter(
    source: Source, describe: Callable[[Source], tuple[Any, Any]], dtype: Any = None, *, shapes_only: bool = False
) -> nn.Module:
    """Return the merged model. `describe` gives a checkpoint's class and config. With no `dtype`, it is streamed."""
    try:
        import peft  # noqa: F401
    except ImportError:
        raise QCompileError(
            f"{source.name} holds an adapter, and merging one needs PEFT. Run pip install peft."
        ) from None
    with located_at(f"The adapter {source.name} cannot be merged"), torch.random.fork_rng([]):
        settings, tensors = read_json(source.fetch(ADAPTER_CONFIG)), adapter_tensors(source)  # type: ignore[arg-type]
        shapes = {_own_name(key): tensors.take(key).type.shape for key in tensors.left()}
        cls, config, base, rows = _base(settings, shapes, describe)
        model = None
        if dtype is None and keeps_its_base(settings) and not rows:
            try:
                opened, loading = stream(cls, config, base, is_empty=shapes_only and not base.is_local)
                model = _with_adapter(source, opened, loading, shapes)
            except (RuntimeError, NotImplementedError) as error:
                warn(
                    f"The base {base.name!r} cannot be streamed ({first_line(error):.200}), so all of it is in memory."
                )
        if model is None:
            given = {"config": config, "dtype": dtype or "auto", "trust_remote_code": False}
            opened, loading = cls.from_pretrained(base.name, **base.arguments, **given, output_loading_info=True)
            if rows:
                opened.resize_token_embeddings(rows, mean_resizing=False)
            model = _with_adapter(source, opened, loading, shapes)
    result = merged(model)[0]
    OPENED[result] = base
    _ADAPTERS[result] = replace(source, name=os.path.abspath(source.name)) if source.is_local else source
    return result


def _own_name(key: str) -> str:
    return key.removeprefix(PREFIX).replace(".base_layer.", ".")


def _base(
    settings: Mapping[str, Any], shapes: Shapes, describe: Callable[[Source], tuple[Any, Any]]
) -> tuple[Any, Any, Source, int | None]:
    """The base's class, config and source, and the number of tokens if the adapter has resized its table."""
    import transformers
    from huggingface_hub import errors

    if not (name := settings.get("base_model_name_or_path")) or not isinstance(name, str):
        raise QCompileError("it does not name its base. Load it with PeftModel.from_pretrained, and compile that.")
    try:
        base = Source.of(name, None if os.path.isdir(os.path.expanduser(name)) else settings.get("revision"))
        own, config = describe(base)
    except (OSError, ValueError, errors.RevisionResolutionError) as error:
        raise QCompileError(
            f"its base {name!r:.200} cannot be loaded ({first_line(error):.200}). Put base_model_name_or_path right in "
            f"its {ADAPTER_CONFIG}, or compile a PeftModel."
        ) from error
    except QCompileError as error:
        raise QCompileError(f"its base {error} To run the adapter on a quantized model, use load_adapter.") from error

    named = model_class(str((settings.get("auto_mapping") or {}).get("base_model_class")))
    table = getattr(transformers, _TASKS.get(settings.get("task_type") or "", ""), {})
    for_task = table.get(type(config), None)
    classes = [x[0] if isinstance(x, tuple) else x for x in (named, for_task, own) if x]
    with torch.device("meta"):
        models = [from_config(cls, config) for cls in dict.fromkeys(classes) if isinstance(config, cls.config_class)]
    # A checkpoint may load as several classes, such as with or without its vision tower. The adapter's names decide.
    model = max(models, key=lambda x: _shared_modules(x, shapes))
    state = tensors_of(model)
    resized = {state[name]: shape[0] for name, shape in shapes.items() if name in state and state[name].shape != shape}
    if resized and settings.get("task_type") in ("SEQ_CLS", "TOKEN_CLS"):
        heads = [rows for x, rows in resized.items() if len(x) == config.num_labels]
        config.num_labels = heads[0] if heads else config.num_labels
    tables = (x for x in model.modules() if isinstance(x, nn.Embedding) and x.weight in resized)
    return type(model), config, base, next((resized[x.weight] for x in tables), None)


def _shared_modules(model: nn.Module, shapes: Shapes) -> int:
    """How many of an adapter's tensors belong to one of the model's modules, or to a part that PEFT adds to one."""
    owners = {name.rpartition(".")[0] for name in tensors_of(model)}
    return sum(any(name.rsplit(".", depth)[0] in owners for depth in (1, 2)) for name in shapes)


def _with_adapter(source: Source, base: Any, loading: Mapping[str, Any], shapes: Shapes) -> nn.Module:
    import peft

    if missing := sorted(set(loading["missing_keys"]) - shapes.keys()):
        raise QCompileError(f"neither it nor its base holds {some('tensor', missing)}, which would be random.")
    state = tensors_of(base)
    written = {memory_of(x): x for name, x in state.items() if name in shapes and isinstance(x, Deferred)}
    values = {key: nn.Parameter(x.load().clone()) for key, x in written.items()}  # PEFT writes to these
    for name in (name for name, x in state.items() if memory_of(x) in values):
        set_tensor(base, name, values[memory_of(state[name])])

    config = peft.PeftConfig.from_pretrained(folder := str(source.folder()))
    config.inference_mode, config.base_model_name_or_path, config.revision = True, base.name_or_path, None
    another = f"it was trained on another model than {base.name_or_path}"
    try:
        with redirect_stdout(sys.stderr):  # PEFT imports other quantizers if they are installed, and some print
            model = peft.get_peft_model(base, config)
        result = model.load_adapter(folder, "default", torch_device="cpu")
    except (ValueError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "size mismatch" not in str(error):
            raise
        raise QCompileError(f"{another}: {' '.join(str(error).split()):.400}") from error
    # Where the table has been resized, PEFT saves further copies of it that it does not load.
    extra = [key for key in result.unexpected_keys if not re.search(r"\.(modules_to_save|original_module)\.", key)]
    if extra and not config.is_prompt_learning:
        raise QCompileError(f"{another}, which has no place for {some('tensor', extra, 2)}.")
    if lacking := [key for key in result.missing_keys if ".lora_" in key]:
        raise QCompileError(f"{another}: it lacks {some('tensor', lacking, 2)}.")
    return model.eval()
