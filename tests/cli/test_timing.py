"""Text streams out in whole characters, and adds up to the decoded text."""

import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from qcompile.cli.timing import TextStream


def test_characters_that_span_tokens_and_leading_spaces_survive():
    pieces = ["</s>", "▁a", "▁b", "c", *(f"<0x{byte:02X}>" for byte in "€".encode())]
    core = Tokenizer(BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    written = []
    stream = TextStream(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"), written.append)
    stream.put(torch.tensor([[1]]))
    for token in (2, 3, 4, 5, 6, 0, 1, 4):
        stream.put(torch.tensor([token]))
    stream.end()
    assert written == [" b", "c", "€", " a", "\ufffd"] and stream.steps == 8
