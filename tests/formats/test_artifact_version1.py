"""An artifact of format version 1 must load for good. Never write the one in `version1/` again."""

import json
from pathlib import Path

import pytest
import torch
from tokenizer import ids_of

import qcompile

HERE = Path(__file__).with_name("version1")
EXPECTED = json.loads((HERE / "expected.json").read_text())


@pytest.mark.parametrize("kernels", ["reference", "cpp"])
def test_it_gives_the_outputs_that_it_gave_when_it_was_written(kernels):
    model = qcompile.load(HERE / "artifact", kernels=kernels, exact_activations=True).float()
    ids = torch.tensor([EXPECTED["input_ids"]])
    torch.testing.assert_close(model(ids).logits[0, -1], torch.tensor(EXPECTED["last_logits"]), rtol=0, atol=1e-3)
    assert model.generate(ids, max_new_tokens=8, eos_token_id=None)[0, 9:].tolist() == EXPECTED["continuation"]
    assert model.tokenizer("a b")["input_ids"] == [1, *ids_of("a b")]
    assert model.report.rotations["online"] == 4 and len(model.report.layers) == 15
