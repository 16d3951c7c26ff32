"""A tiny random model of any type that transformers registers, and inputs for it.

The type's default config is shrunk by rules over the names of its attributes. `EXCEPTIONS` has what they miss.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

KINDS = {  # the name of each type's class
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "sequence": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
VOCABULARY, WIDTH, HEADS, WINDOW = 256, 64, 4, 8
HEAD = WIDTH // HEADS
GRID = 4  # patches along a picture's side
MOST_VALUES = 30_000_000

# The most that an integer may be, or each one of a list. The first pattern that matches the whole name counts.
LIMITS = {
    r".*vocab(_size.*)?|num_hash_buckets|codebook_size|num_embeddings|ngram_vocab_size_base": VOCABULARY,
    r"max_.*position.*|n_positions|n_ctx|max_seq_len|context_length|model_max_length|position_embedding_size": 512,
    r"qk_(rope|nope)_head_dim|rotary_dim|time_step_rank|mamba_dt_rank|d_rel": HEAD // 2,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r".*head_?dim|d_kv|(mamba_)?d_head|dim_head|kv_channels|attention_head_size|.*state_size|mamba_d_state": HEAD,
    r".*(key_value|kv|kv_n)_heads|num_query_groups|linear_num_key_heads": HEADS // 2,
    r".*heads|n_head|num_attention_heads_per_layer": HEADS,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|n_groups?|num_expert_group|o_groups|zero_expert_num": 2,
    r".*layer_period|index_kpool|pooling_kernel_size|num_filters": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|num_feedforward_networks|num_sparse_.*_layers": 1,
    r".*layer_offset|insert_layer_id|channel_multiplier|max_num_tiles|num_codebooks": 1,
    r"(moe_)?num_(local_)?experts|n_routed_experts|num_query_tokens|latent_query_num|mm_tokens_per_image": 4,
    r".*(num|n)_latents": 4,
    r".*(intermediate|ffn).*_(size|dim).*|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size|hidden_dim": 2 * WIDTH,
    r"share_expert_dim|mamba_d_ssm": 2 * WIDTH,
    r".*rank|base_channels": WIDTH // 2,
    r"coordinate_size": 12,  # four of these and two of the next make up the width
    r"shape_size": 8,
    r"attention_hidden_size": 2 * WIDTH,
    r".*hidden_size.*|.*(emb|embed|embedding)_(size|dims?)|d_model|n_embd|dim|d_latents|lru_width": WIDTH,
    r".*(projection|projector_input|output|proj)_(dim|size)|intra_bottleneck_size|prediction_head_size": WIDTH,
    r"output_channels|downsample_channels|post_conv_.*_channels|prompt_mid_dim|image_size|block_multiple_of": WIDTH,
    r"sliding_window(_size)?|.*attention_window(_size)?|local_attention|local_radius|keep_window_size": WINDOW,
    r"(mamba_|attention_)?chunk_size|.*_chunk_length|(global_|index_)?block_size|index_topk|floor_scale": WINDOW,
    r"depths|block_sizes|num_block_repeats|stage_num_blocks|n_attn_blocks|num_res_blocks": 1,
    r".*_layers|n_layer|layers|.*depth|num_blocks|num_self_attends_per_block|num_layers_per_stack": 2,
    r"index_topk_blocks|hc_sinkhorn_iters|stage_numb_of_layers|[HL]_cycles": 2,
}
DEPTH = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")
LAYER_INDICES = r".*_(indexes|idxs|layer_indices|layers_indices|layer_ids)|(moe|mlp_only|cross_attention)_layers"
UNSET = {  # for what a default config leaves as None, though its model needs it
    r"num_key_value_heads|num_experts_per_tok|top_k_experts|indexer_(n_heads|compress_ratio)": 2,
    r"n_shared_experts|n_group|topk_group|indexer_kv_heads": 1,
    r"n_routed_experts|num_experts": 4,
    r"(indexer_)?head_dim": HEAD,
    r"indexer_budget": WINDOW,
    r"moe_intermediate_size": 2 * WIDTH,
    r"pad_token_id|decoder_start_token_id": 0,
    r"image_token_(id|index)": 200,
    r"mlp_layer_types": ["dense", "sparse"],
    r"vocabulary_map": {"<image>": 200, "<|extra_200|>": 201},
}
TOKEN = r".*token_(id|ids|index)|im_.*_id|image_patch_id"
PIXELS = ("pixel_values", "pixel_values_images", "high_res_pixel_values", "image_patches", "flattened_patches")
LAYOUTS = (
    *("whole", "whole, with its size", "one tile", "two tiles", "tiles of one", "flat patches"),
    *("flat patches of one frame", "square patches", "rows of patches", "rows of numbered patches", "a strip"),
    *("rows of merged patches", "patches with channels last"),
)

# By model type, which may be that of a sub-config. These are set after the rules.
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_SWIN = {"embed_dim": 16, "num_heads": [2] * 4, "depths": [2, 1, 1, 1], "window_size": 2}
EXCEPTIONS: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {GRID**2: 4}},
    "bamba": {"attn_layer_indices": [1]},
    "bit": {"num_groups": 4},
    "blt": {"use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": 200} | {f"IMGIMG{'ABCDEFGH'[x]}Z": 202 + x for x in range(8)}},
    "chameleon_vqgan": {"num_embeddings": 8},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "cvt": {"depth": [1, 2, 3], "num_heads": [HEADS] * 3},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "diffusion_gemma_text": {"global_head_dim": 2 * HEAD},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 1.0, "hidden_dim": 128},
    "emu3": {"vocabulary_map": UNSET["vocabulary_map"] | {f"<|visual token {x:06}|>": 202 + x for x in range(8)}},
    "emu3_vqgan": {"codebook_size": 8, "hidden_size": WIDTH // 2},
    "esmc": {"num_key_value_heads": HEADS},
    "falcon_h1": {"mamba_d_head": HEAD},
    "gemma3n_text": {
        "num_hidden_layers": 4,  # the last two share the keys and values of the first two
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "activation_sparsity_pattern": [0.9, 0.0] * 2,
        "intermediate_size": 2 * WIDTH,
    },
    "gemma4_text": {"global_head_dim": 2 * HEAD},
    "gemma4_unified_text": {"global_head_dim": 2 * HEAD},
    "gemma4_unified_vision": {"output_proj_dims": WIDTH},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hgnet_v2": {"stage_in_channels": [48, 64, 64, 64], "stage_out_channels": [64] * 4, "stage_mid_channels": [16] * 4},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1, "L_cycles": 1},
    "hunyuan_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2] * 4}},
    "inkling_vision": {"patch_size": 4, "n_layers": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 96},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "mamba2": {"num_heads": 2 * HEADS},
    "mllama_vision_model": {"vision_output_dim": 2 * WIDTH, "supported_aspect_ratios": [[1, 1]]},
    "mobilevitv2": {"image_size": 128, "width_multiplier": 0.25},
    "molmo2_vision": {"image_size": [GRID * 14] * 2},
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
    "muse_spark": {"out_hidden_size": 4 * WIDTH},
    "muse_spark_audio": {"num_hidden_layers": 4, "patch_sizes": [2] * 4, "hidden_sizes": [16] * 4, "depths": [1] * 4},
    "paddleocr_vl_text": {"rope_parameters": _ROPE},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 201},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 201},
    "radio": {"video_temporal_patch_size": 2},
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [16, 32], "hash_seed": 0},
    "shieldgemma2": {"yes_token_index": 8, "no_token_index": 9},
    "step3p5": {"sliding_window": WINDOW},
    "rwkv": {"attention_hidden_size": WIDTH},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "mamba", "hybrid"], "attention_head_dim": 32},
} | dict.fromkeys(("swin", "swinv2", "donut-swin"), _SWIN)


class NotRunnableError(Exception):
    """transformers itself cannot build the model at a tiny size, or cannot run it."""


def tiny_model(kind: str, model_type: str, repeats: int = 1) -> Any:
    """`repeats` multiplies its depth."""
    names = KINDS[kind][model_type]
    model_class = getattr(transformers, names if isinstance(names, str) else names[0])
    config = transformers.CONFIG_MAPPING[model_type]()
    if model_class.config_class in config.sub_configs.values() or not isinstance(config, model_class.config_class):
        config = model_class.config_class()  # the text model of a larger one
    config = _shrunk(config, kind, {}, repeats)
    with torch.device("meta"):
        skeleton = model_class(config)
    sizes = {name: x.numel() for name, x in (*skeleton.named_parameters(), *skeleton.named_buffers())}
    if sum(sizes.values()) > MOST_VALUES:
        raise NotRunnableError(f"it keeps {sum(sizes.values()):,} values, most in {max(sizes, key=sizes.__getitem__)}")
    torch.manual_seed(0)
    return randomized(model_class(config).eval())


def _shrunk(config: Any, kind: str, tokens: dict[int, int], repeats: int) -> Any:
    """`tokens` holds the new id of each special token, which sub-configs must agree on."""
    common = {x.name for x in dataclasses.fields(transformers.PreTrainedConfig)}
    fields = {x.name: x.default for x in dataclasses.fields(config) if x.name not in common and x.name in vars(config)}
    old = {name: vars(config)[name] for name in fields}
    if old.get("vision_config", True) is None and f"{config.model_type}_vision" in transformers.CONFIG_MAPPING:
        old["vision_config"] = transformers.CONFIG_MAPPING[f"{config.model_type}_vision"]()
    new = {}
    for name, value in (old | (layers := _fewer_layers(old, repeats))).items():
        if isinstance(value, transformers.PreTrainedConfig):
            new[name] = _shrunk(value, kind, tokens, repeats)
        elif value is None:
            new[name] = _look_up(UNSET, name)
        elif re.fullmatch(TOKEN, name):
            new[name] = _token(value, tokens)
        elif (limit := _look_up(LIMITS, name)) and (name not in layers or name.endswith("per_layer")):
            new[name] = _at_most(value, limit)
        elif name in layers or fields[name] is not None or type(value) is not int:  # the config derives the others
            new[name] = value
    return type(config)(**new | _related(config, new, kind) | EXCEPTIONS.get(config.model_type, {}))


def _related(config: Any, new: dict[str, Any], kind: str) -> dict[str, Any]:
    """The settings that must fit others."""
    found: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "num_kv_shared_layers": min(2, new.get("num_kv_shared_layers", 0)),
    }
    found |= {"out_features": None, "out_indices": [1], "vision_feature_layers": [-2, -1]}
    if isinstance(new.get("vision_feature_layer"), list | tuple):
        found["vision_feature_layer"] = [-2, -1]
    if kind == "causal":
        found["is_decoder"] = True
    if "kv_lora_rank" in new:  # latent attention has no groups
        found["num_key_value_heads"] = HEADS
        if getattr(config, "head_dim", None) == config.qk_rope_head_dim:
            found["head_dim"] = new["qk_rope_head_dim"]
    if type(new.get("image_size")) is int:
        is_flat = type(new.get("patch_size")) is int and "depths" not in new
        found["image_size"] = GRID * new["patch_size"] if is_flat else 64
        found["num_image_tokens"] = GRID**2
    if "image_grid_pinpoints" in new:
        found["image_grid_pinpoints"] = [[new["vision_config"].image_size] * 2]
    if "mrope_section" in (config.ignore_keys_at_rope_validation or ()) and (rope := new.get("rope_parameters")):
        pairs = int(HEAD * rope.get("partial_rotary_factor", 1)) // 2
        found["rope_parameters"] = rope | {"mrope_section": [third := (pairs + 1) // 3, third, pairs - 2 * third]}
    start = {"decoder_start_token_id": 0} if config.is_encoder_decoder and "decoder_start_token_id" not in new else {}
    return {name: value for name, value in found.items() if name in new} | start


def _look_up(rules: dict[str, Any], name: str) -> Any:
    return next((value for pattern, value in rules.items() if re.fullmatch(pattern, name)), None)


def _fewer_layers(settings: dict[str, Any], repeats: int) -> dict[str, Any]:
    """The depth and the lists about layers, for a model that keeps one layer of each type and at least two."""
    name = next((x for x in DEPTH if type(settings.get(x)) is int), None)
    if name is None or (depth := settings[name]) < 2:
        return {}
    lists = {key: x for key, x in settings.items() if isinstance(x, list | tuple)}
    indices = {key: x for key, x in lists.items() if re.fullmatch(LAYER_INDICES, key)}
    patterns = {key: x for key, x in lists.items() if len(x) == depth and "layer" in key and key not in indices}
    patterns |= {key: x for key, x in lists.items() if len(x) == depth > 8 and key not in indices}
    columns = [*patterns.values(), *([layer in x for layer in range(depth)] for x in indices.values())]
    firsts = {column.index(value) for column in columns for value in column}
    kept = sorted(firsts if len(firsts) > 1 else {0, 1})[:4] * repeats
    return (
        {name: len(kept)}
        | {key: [x[layer] for layer in kept] for key, x in patterns.items()}
        | {key: [new for new, layer in enumerate(kept) if layer in x] for key, x in indices.items()}
    )


def _at_most(value: Any, limit: int) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_at_most(x, limit) for x in value)
    return min(value, limit) if type(value) is int else value


def _token(value: Any, tokens: dict[int, int]) -> Any:
    """Special tokens keep ids below 8, and otherwise take the last ones of the vocabulary."""
    if isinstance(value, list | tuple):
        return type(value)(_token(x, tokens) for x in value)
    return tokens.setdefault(value, VOCABULARY - 1 - len(tokens)) if value and value >= 8 else value


@torch.no_grad()
def randomized(model: nn.Module) -> nn.Module:
    """Gains, biases and means that are not 1 or 0, and weights under which a wrong mask or position shows."""
    for module in model.modules():
        for parameter in (x for x in module.parameters(recurse=False) if x.is_floating_point() and x.numel()):
            noise = torch.randn(parameter.shape)
            if parameter.squeeze().ndim <= 1:
                parameter += 0.2 * noise
            elif isinstance(module, nn.Embedding):
                parameter.copy_(0.3 * noise + 0.1)
            else:
                is_convolution = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
                parameter.copy_(noise * (parameter[0].numel() if is_convolution else parameter.shape[-1]) ** -0.5)
    norms = [x for x in model.modules() if isinstance(x, nn.BatchNorm2d)]
    if norms and model.main_input_name == "pixel_values":  # without real statistics the input fades with depth
        for norm in norms:
            norm.train().momentum = 1.0
        model(**Inputs(model, "whole").call(8, 1))
    return model.eval()


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Makes calls of one model. Each row has a picture if there is a `layout`."""

    model: Any
    layout: str | None = None
    placeholders: int = 0  # tokens that stand for one picture

    @functools.cached_property
    def accepted(self) -> list[str]:
        return list(inspect.signature(self.model.forward).parameters)

    def setting(self, *names: str, default: Any = None) -> Any:
        """The first of these that the vision config has, or else the model's config, or else the text config."""
        config = self.model.config
        configs = getattr(config, "vision_config", None), config, getattr(config, "text_config", None)
        return next((x for c in configs for name in names if (x := getattr(c, name, None)) is not None), default)

    def text(self, batch: int, length: int) -> Tensor:
        return torch.randint(8, 200, (batch, length), generator=torch.Generator().manual_seed(100 * batch + length))

    def call(self, batch: int, length: int, scale: int = 1) -> dict[str, Tensor]:
        """`length` counts the tokens of text, and `scale` multiplies a picture's height."""
        ids = self.text(batch, length)
        if self.placeholders:
            token = self.setting("image_token_id", "image_token_index", "image_patch_id", default=0)
            middle = torch.full((batch, self.placeholders * scale), token)
            ids = torch.cat([ids[:, : length // 2], middle, ids[:, length // 2 :]], 1)
        call = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self.model.config.is_encoder_decoder and self.model.can_generate():
            call |= {"decoder_input_ids": self.text(batch, length // 2 + 1), "bbox": boxes(ids)}
        elif self.model.config.is_encoder_decoder and isinstance(end := self.setting("eos_token_id"), int):
            ids[:, length // 2] = end  # which such a classifier reads
        if self.layout:
            call |= self._pictures(ids, scale)
        if "input_ids" not in self.accepted:
            del call["attention_mask"]
        return {name: call[name] for name in self.accepted if name in call}

    def _pictures(self, ids: Tensor, scale: int) -> dict[str, Tensor]:
        batch, patch, size = len(ids), self.setting("patch_size", default=16), self.setting("image_size", default=64)
        patch, size = (x if isinstance(x, int) else x[0] for x in (patch, size))
        rows, area = GRID * scale, 3 * patch * patch
        frames = self.setting("temporal_patch_size", "patch_temporal", default=1)
        shape = {
            "whole": (batch, 3, size * scale, size),
            "whole, with its size": (batch, 3, size * scale, size),
            "one tile": (batch, 1, 3, size * scale, size),
            "two tiles": (batch, 2, 3, size * scale, size),
            "tiles of one": (batch, 1, 1, 3, size * scale, size),
            "flat patches": (batch * rows * GRID, area * frames),
            "flat patches of one frame": (batch * rows * GRID, area),
            "square patches": (batch * rows * GRID, 3, patch, patch),
            "rows of patches": (batch, rows * GRID, area),
            "rows of numbered patches": (batch, rows * GRID, 2 + self.setting("patch_embed_hidden_size", default=0)),
            "rows of merged patches": (batch, rows * GRID, area * self.setting("pooling_kernel_size", default=1) ** 2),
            "patches with channels last": (batch * rows * GRID, frames, patch, patch, 3),
            "a strip": (1, 3, patch, batch * rows * GRID * patch),
        }[self.layout or ""]
        pixels = torch.randn(shape, generator=torch.Generator().manual_seed(batch))
        if self.layout == "rows of numbered patches":
            pixels[..., :2] = torch.cartesian_prod(torch.arange(rows), torch.arange(GRID)) + 1
        is_picture = ((ids < 8) | (ids >= 200)).long()
        each = {
            "image_grid_thw": [1, rows, GRID],
            "image_grid_hw": [rows, GRID],
            "image_grids": [scale, 1, 0, 0],
            "target_sizes": [rows, GRID],
            "spatial_shapes": [rows, GRID],
            "image_merge_sizes": 2,
            "image_position_ids": [[x, y] for y in range(rows) for x in range(GRID)],
            "aspect_ratio_ids": [1],
            "aspect_ratio_mask": [[1]],
            "cross_attention_mask": [[[1]]] * ids.shape[1],
            "image_attention_mask": [[1]] * ids.shape[1],
            "qformer_input_ids": [8, 9, 10],
        }
        if self.layout != "whole":
            each["image_sizes"] = [size * scale, size]
        if self.layout == "rows of patches":
            each["pixel_attention_mask"] = [1] * rows * GRID
        return (
            {name: torch.tensor([x] * batch) for name, x in each.items()}
            | {"image_token_pooling": torch.arange(batch * rows * GRID).view(batch * scale, -1)}
            | dict.fromkeys(PIXELS, pixels)
            | dict.fromkeys(("mm_token_type_ids", "token_type_ids", "image_embeds_position_mask"), is_picture)
        )


def boxes(ids: Tensor) -> Tensor:
    return torch.stack([ids % 7, ids % 5, ids % 7 + 9, ids % 5 + 9], -1)


def logits_of(output: Any) -> Tensor:
    return output["logits"] if "logits" in output else output[0]


def with_pictures(model: Any) -> Inputs | None:
    """The first way to pass a picture that the model runs, and that its logits depend on."""
    for layout in LAYOUTS:
        counts = [1, 0]
        for count in counts:
            try:
                if _sees_pictures(inputs := Inputs(model, layout, count), 1) and _sees_pictures(inputs, 2):
                    return inputs
            except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError) as error:
                counts += [x for x in dict.fromkeys(_counts_in(str(error))) if count == 1 and x not in counts]
    return None


def _counts_in(message: str) -> Iterator[int]:
    """A model that is given too few placeholders says how many features it has, or how many values."""
    if re.search("token|shape mismatch", message):
        numbers = [int(x) for x in re.findall(r"\d+", message)]
        yield from (x for number in numbers for x in (number, number // WIDTH) if 0 < x <= 300)


@torch.no_grad()
def _sees_pictures(inputs: Inputs, batch: int) -> bool:
    call = inputs.call(batch, 8)
    other = {name: x.abs() if name in PIXELS else x for name, x in call.items()}
    return not torch.allclose(logits_of(inputs.model(**call)), logits_of(inputs.model(**other)))
