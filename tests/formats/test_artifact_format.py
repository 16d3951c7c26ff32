"""The keys and words on disk. If a test here fails after a rename in the source, the rename has changed the format."""

import json
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from artifacts import edit, packed_llama

from qcompile.formats.artifact import load, records, save
from qcompile.formats.artifact.signature import SignatureRecord, decode_signature, encode_signature
from qcompile.formats.artifact.types import SizeNames
from qcompile.formats.assets import Assets
from qcompile.ir.language import Case, Documents, LanguageModel, Positions, TokenTypes
from qcompile.ir.signature import Axis, Input, Kind, Setting, Signature, Structure
from qcompile.ir.split_model import Origin
from qcompile.report import Choice, Layer, Report, Skip

ASSEMBLY = Path(__file__).with_name("version2") / "assembly"
TENSOR = Structure(Kind.TENSOR)


def test_a_signature_with_every_field():
    others = [Structure(Kind.VALUE, value=np.float64(0.5)), Structure(Kind.VALUE, value=-math.inf)]
    others += map(Structure, (Kind.TUPLE, Kind.LIST, Kind.NAMED_TUPLE, Kind.RECORD))
    signature = Signature(
        ("a",),
        Structure(Kind.DICT, (TENSOR, TENSOR, TENSOR, *others), tuple("abcdefghi")),
        (
            Input("a", (Axis("s0", 1, 9), 2), torch.int32, is_exact=True),
            Input("b", (Axis("s0"), 2), torch.int64, 1),
            Input("c", (1, 2), torch.int64, Positions(True, 3)),
        ),
        TENSOR,
        LanguageModel(50, 9, Positions(True, 3), 0, 7, frozenset(Case)),
        ("scale",),
        Documents.APART,
        TokenTypes(2, True),
        ("b",),
        (
            Setting("d", None),
            Setting("e", others[0], Structure(Kind.RECORD, (TENSOR,), ("y",), class_name="m.C"), (0,)),
        ),
        ("z",),
        (((0, 0), (1, 0)),),
    )
    content = records.encode(encode_signature(signature, SizeNames()))
    children = [{"kind": "tensor"}] * 3 + [{"kind": "value", "value": 0.5}, {"kind": "value", "non_finite": "-inf"}]
    children += [{"kind": kind} for kind in ("tuple", "list", "named_tuple", "record")]
    assert json.loads(content) == {
        "positional": ["a"],
        "arguments": {"kind": "dict", "children": children, "keys": list("abcdefghi")},
        "inputs": [
            {"name": "a", "dtype": "int32", "shape": [{"size": "s0", "low": 1, "high": 9}, 2], "exact": True},
            {"name": "b", "dtype": "int64", "shape": [{"size": "s0"}, 2], "default": 1},
            {"name": "c", "dtype": "int64", "shape": [1, 2], "default": {"skips_padding": True, "padding_id": 3}},
        ],
        "result": {"kind": "tensor"},
        "language_model": {
            "vocabulary": 50,
            "context": 9,
            "positions_skip_padding": True,
            "positions_padding_id": 3,
            "label_shift": 0,
            "longest_text": 7,
            "uncaptured": ["extras", "forward", "labels", "no_mask", "no_positions"],
        },
        "attributes": ["scale"],
        "documents": "apart",
        "token_types": {"lookup": 2, "is_added": True},
        "defaulted": ["b"],
        "settings": [
            {"name": "d"},
            {
                "name": "e",
                "value": {"kind": "value", "value": 0.5},
                "result": {"kind": "record", "children": [{"kind": "tensor"}], "keys": ["y"], "class": "m.C"},
                "outputs": [0],
            },
        ],
        "ignored": ["z"],
        "no_broadcast": [[[0, 0], [1, 0]]],
    }
    assert decode_signature(records.decode(content, SignatureRecord)) == signature
    assert [x.value for x in Documents] == ["joined", "apart", "apart_without_cache"]


def test_a_report_with_every_field():
    """Unknown fields are skipped here, so a renamed one would silently load as its default."""
    layer = {"name": "a", "shape": [2, 3], "scheme": "W4", "method": "rtn", "error": 0.5, "kernel": "cpp"}
    choice = {"step": "R1", "taken": True, "why": "it helps", "error_without": 0.5, "error_with": 0.25}
    data = {"bytes": 1, "bits_per_weight": 4.5, "quantized_fraction": 0.5, "calibration_tokens": 2}
    data |= {"output_error": {"kind": "kl", "value": 0.25, "on": "text"}}
    data |= {"rotations": {"R1": 1}, "permutations": {"fused": 1}, "scaled_spaces": 3, "kv_bits": 8}
    data |= {"layers": [layer | {"outliers_before": 9.0, "outliers_after": 2.0, "bits": 4.25}], "choices": [choice]}
    data |= {"learned": [choice], "skipped": [{"what": "R4", "why": "no place"}], "worst_layers": ["a"]}
    report = records.decode(json.dumps(data).encode(), Report)
    assert report.layers == [Layer("a", (2, 3), "W4", "rtn", 0.5, "cpp", 9.0, 2.0, 4.25)]
    assert (report.learned, report.skipped) == ([Choice("R1", True, "it helps", 0.5, 0.25)], [Skip("R4", "no place")])
    assert json.loads(report.to_json()).items() >= data.items()


def test_an_assembly_with_every_field(tmp_path):
    model = load(ASSEMBLY)[0]
    uses = [replace(model.weight_uses[0], is_transposed=True, is_fallback=True)]
    changes = {"origin": Origin("A", "sdpa"), "language_model": LanguageModel(5, None), "settings": {"first": "ab"}}
    save(replace(model, weight_uses=uses, **changes), Assets(), tmp_path)
    data = json.loads((tmp_path / "assembly.json").read_text())
    assert list(data) == ["model_class", "dtype", "attention", "language_model", "parts", "stands", "floats"]
    assert list(data["parts"][0]) == ["module", "graph", "settings"]
    assert list(data["parts"][0]["graph"]) == ["dtype", "signature", "nodes", "outputs", "basis_changes"]
    assert list(data["stands"][0]) == ["names", "graph", "transposed", "spare"]
    assert list(data["floats"][0]) == ["name", "constant"]


@pytest.mark.parametrize("changes", [{}, {"R1": 1, "scaling": 3}])
def test_changes_of_basis_come_from_the_report_only_if_the_graph_lacks_the_field(changes, tmp_path):
    save(replace(packed_llama().program, basis_changes=Counter(changes)), Assets(), tmp_path)
    edit(tmp_path, "report.json", lambda data: data.update(rotations={"R1": 5, "R2": 0}, scaled_spaces=2))
    assert dict(load(tmp_path)[0].basis_changes) == changes
    edit(tmp_path, "graph.json", lambda data: data.pop("basis_changes"))
    assert dict(load(tmp_path)[0].basis_changes) == {"R1": 5, "scaling": 2}


def test_each_part_keeps_its_own_changes_of_basis_and_never_takes_the_reports_totals(tmp_path):
    model = load(ASSEMBLY)[0]
    model.parts["first"].basis_changes["online"] = 2
    model.report.rotations["online"] = 3
    save(model, Assets(), tmp_path)
    assert [dict(x.basis_changes) for x in load(tmp_path)[0].programs] == [{"online": 2}, {}, {}, {}]
    edit(tmp_path, "assembly.json", lambda data: data["parts"][0]["graph"].pop("basis_changes"))
    assert not any(x.basis_changes for x in load(tmp_path)[0].programs)
