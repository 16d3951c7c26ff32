"""Tiny models of text and sound, saved with their tokenizers and processors as they are on a hub."""

import json
import string

import torch
import transformers
from models import randomize

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *".,?"]
WORDS += [f"##{letter}" for letter in string.ascii_lowercase]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXTS = ["A cat.", "Two dogs run after a ball, again.", "Why?"]


def word_pieces():
    """Like BERT's, it gives token types."""
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}, model_max_length=96)


def saved_encoder(folder, auto_class, family="bert", **settings):
    sizes = SIZES | {"hidden_dim": 64} if family == "distilbert" else SIZES
    config = transformers.AutoConfig.for_model(family, vocab_size=len(WORDS), **sizes, **settings)
    randomize(auto_class.from_config(config)).save_pretrained(folder)
    word_pieces().save_pretrained(folder)
    return str(folder)


def saved_embedder(folder):
    """Its config names a class with a head, and it pools the first token, which is not the default."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    inner = Transformer(saved_encoder(folder / "inner", transformers.AutoModel))
    model = SentenceTransformer(modules=[inner, Pooling(32, "cls"), Dense(32, 8), Normalize()], prompts={"query": "q "})
    model.save(str(folder := folder / "embedder"), create_model_card=False)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))
    return str(folder)


def saved_whisper(folder):
    tokens = [*string.ascii_lowercase, "<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"]
    ids = {"eos_token_id": 26, "pad_token_id": 26, "bos_token_id": 26, "decoder_start_token_id": 27}
    sizes = {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in _WHISPER.items()}
    config = transformers.WhisperConfig(
        vocab_size=len(tokens), d_model=32, num_mel_bins=8, max_source_positions=50, **sizes, **ids
    )
    model = randomize(transformers.WhisperForConditionalGeneration(config))
    model.generation_config = transformers.GenerationConfig(
        **ids, suppress_tokens=[26, 27, 28], no_timestamps_token_id=28
    )
    model.save_pretrained(folder)
    tokenizer = transformers.WhisperTokenizer(vocab={x: index for index, x in enumerate(tokens)}, merges=[])
    features = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    transformers.WhisperProcessor(features, tokenizer).save_pretrained(folder)
    return str(folder)


_WHISPER = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}


def assert_alike(actual, expected, tolerance=1e-4):
    """Compare two libraries' results, which nest numbers, strings and arrays."""
    if isinstance(expected, dict | list | tuple):
        assert type(actual) is type(expected) and len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_alike(actual[key], expected[key], tolerance)
    elif isinstance(expected, str | None):
        assert actual == expected
    else:
        torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=tolerance, rtol=tolerance)
