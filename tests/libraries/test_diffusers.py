"""Compiled denoisers, autoencoders and text encoders in diffusers' pipelines."""

import importlib
import warnings

import pytest
import torch
import transformers
from encoders import SIZES, WORDS, assert_alike, word_pieces
from models import randomize, relative_error

import qcompile
from qcompile.system import diffusers_private

diffusers = pytest.importorskip("diffusers")
FLOAT = {"scheme": "float", "kernels": "reference"}
LATENTS, TEXT = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 32)


def autoencoder():
    return randomize(diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, sample_size=8))


def picture(pipe, **settings):
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    return pipe(**settings, num_inference_steps=2, generator=generator, output_type="pt").images


def own_code_calls(q):
    return [skip for skip in q.report.skipped if skip.what in ("the graph", "the graph, for some calls")]


@pytest.fixture(scope="module")
def original():
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    sizes = {"layers_per_block": 1, "norm_num_groups": 4, "cross_attention_dim": 32, "attention_head_dim": 2}
    unet = randomize(diffusers.UNet2DConditionModel(sample_size=8, **blocks, **sizes))
    encoder = randomize(transformers.CLIPTextModel(transformers.CLIPTextConfig(**SIZES, vocab_size=len(WORDS))))
    (tokenizer := word_pieces()).model_max_length = 12
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(
        autoencoder(), encoder, tokenizer, unet, scheduler, None, None, None, False
    )


@pytest.fixture(scope="module")
def compiled(original):
    parts = {
        "unet": qcompile.compile(original.unet, example_inputs=(LATENTS, 10, TEXT), **FLOAT),
        "text_encoder": qcompile.compile(original.text_encoder, example_kwargs={"output_hidden_states": True}, **FLOAT),
    }
    with warnings.catch_warnings(action="error", category=qcompile.QCompileWarning):
        parts["vae"] = qcompile.compile(original.vae, **FLOAT)
    return diffusers.StableDiffusionPipeline(**original.components | parts, requires_safety_checker=False)


def test_a_pipeline_runs_the_graphs_under_integer_and_float_time_steps(original, compiled):
    assert_alike(picture(compiled, prompt="a cat"), picture(original, prompt="a cat"))
    euler = {"scheduler": diffusers.EulerDiscreteScheduler(steps_offset=1)}
    ours, theirs = (type(x)(**x.components | euler, requires_safety_checker=False) for x in (compiled, original))
    assert_alike(picture(ours, prompt=["a", "b"]), picture(theirs, prompt=["a", "b"]))
    assert not own_code_calls(compiled.unet)


def test_saved_and_opened_by_diffusers(original, compiled, tmp_path):
    compiled.save_pretrained(tmp_path / "compiled")
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "compiled")
    assert_alike(picture(loaded, prompt="a cat"), picture(original, prompt="a cat"))
    assert loaded.unet.config.cross_attention_dim == loaded.unet.config["cross_attention_dim"] == 32
    assert not own_code_calls(loaded.unet)
    with torch.no_grad():
        for given in ({}, {"return_dict": False, "class_labels": None}, {"encoder_attention_mask": TEXT[..., 0] > 0}):
            assert_alike(loaded.unet(LATENTS, 3, TEXT, **given), original.unet(LATENTS, 3, TEXT, **given))
        ids = torch.tensor([[2, 7, 9, 3]])
        assert_alike(*(x.text_encoder(ids, output_hidden_states=True) for x in (loaded, original)))

    original.save_pretrained(tmp_path / "float")
    given = {name: loaded.components[name] for name in ("unet", "vae", "text_encoder")}
    mixed = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "float", **given).to("cpu", torch.bfloat16)
    assert mixed.unet is loaded.unet and mixed.dtype == torch.bfloat16
    image = torch.randn(1, 3, 8, 8)
    latents = mixed.vae.encode(image.bfloat16()).latent_dist.mode()
    assert latents.dtype == mixed.vae.decode(latents).sample.dtype == torch.bfloat16
    assert relative_error(latents, original.vae.encode(image).latent_dist.mode().detach()) < 0.02
    with pytest.raises(ValueError, match="should be"):  # diffusers still checks anything else
        diffusers.DiffusionPipeline.from_pretrained(tmp_path / "float", unet=torch.nn.Identity())


def test_a_transformer_with_no_example_is_quantized_layer_by_layer(tmp_path):
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    widths = {"in_channels": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 4, 8)}
    (model := randomize(diffusers.FluxTransformer2DModel(**sizes, **widths))).save_pretrained(tmp_path / "float")
    with pytest.warns(qcompile.QCompileWarning, match="no example"):
        qcompile.compile(tmp_path / "float", "W8A16", kernels="reference").save(tmp_path / "artifact")
    q = qcompile.load(tmp_path / "artifact", kernels="reference")
    assert len(q.report.layers) == sum(isinstance(x, torch.nn.Linear) for x in model.modules())

    def latents(denoiser):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        (pipe := diffusers.FluxPipeline(scheduler, None, None, None, None, None, denoiser)).set_progress_bar_config(
            disable=True
        )
        texts = {
            "prompt_embeds": TEXT,
            "pooled_prompt_embeds": TEXT[:, 0],
            "generator": torch.Generator().manual_seed(0),
        }
        return pipe(**texts, height=32, width=32, num_inference_steps=2, output_type="latent").images

    assert 0 < relative_error(latents(q), latents(model)) < 0.03


def test_an_autoencoder_with_no_example_has_its_convolutions_quantized():
    model = randomize(
        diffusers.AutoencoderKL(block_out_channels=(64,), norm_num_groups=4, mid_block_add_attention=False)
    )
    q = qcompile.compile(model, "W8A16", kernels="reference")
    assert q.report.quantized_fraction > 0.9
    assert 0 < relative_error(q.decode(LATENTS).sample, model.decode(LATENTS).sample.detach()) < 0.03


def test_cache_context_is_no_edit():
    class Denoiser(diffusers.ModelMixin, diffusers.ConfigMixin, diffusers.CacheMixin):
        @diffusers.configuration_utils.register_to_config
        def __init__(self, width):
            super().__init__()
            self.layer = torch.nn.Linear(width, width)

        def forward(self, x):
            return self.layer(x)

    q = qcompile.compile(model := Denoiser(32), example_inputs=(TEXT,), **FLOAT)
    with q.cache_context("cond"):
        assert_alike(q(TEXT), model(TEXT))
    assert q.config.width == q.layer.in_features == 32 and not own_code_calls(q)


def test_a_setting_that_the_config_lacks_is_not_lost_in_saving(tmp_path):
    (model := autoencoder()).enable_tiling()
    qcompile.compile(model, **FLOAT).save(tmp_path)
    with pytest.raises(qcompile.QCompileError, match="model="):
        qcompile.load(tmp_path)
    assert qcompile.load(tmp_path, model=model, kernels="reference").use_tiling


def test_the_private_names_still_exist():
    module = importlib.import_module(diffusers_private.PIPELINES)
    assert all(hasattr(getattr(module, name), "__wrapped__") for name in diffusers_private.HOOKED)
