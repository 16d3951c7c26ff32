"""A damaged or malformed artifact gives a `QCompileError` that names the file, and nothing in it is ever run."""

import json
import os
import random
import re
import resource
import shutil

import psutil
import pytest
import torch
from artifacts import contents, edit, packed_llama, sign
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from qcompile.errors import QCompileError
from qcompile.formats.artifact import graph, load, manifest, save, vocabulary
from qcompile.formats.assets import Assets
from qcompile.ir import ops
from qcompile.ir.ops import aten, qc
from qcompile.ir.state import STATE_OPS

SHARD = "weights-00001-of-00001.safetensors"
CODE = "x=__import__('os').mkdir('ran')#\"'\n"


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pristine")
    save(packed_llama().program, Assets({"config.json": b'{"model_type": "llama"}'}), folder)
    return folder


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "artifact")


def first(data, op):
    return next(node for node in data["nodes"] if node["op"] == op)


def damage(content, rng):
    at = rng.randrange(len(content))
    return rng.choice(
        [
            content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :],
            content[:at],
            content[:at] + rng.randbytes(rng.randint(1, 9)) + content[at:],
            content + b"\n",
            None,
        ]
    )


@pytest.fixture
def memory_cap():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (512 << 20), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


def test_a_thousand_damaged_artifacts_each_name_their_file(folder, memory_cap):
    files, rng = sorted(contents(folder).items()), random.Random(0)
    for _ in range(1000):
        name, content = rng.choice(files)
        (folder / name).unlink() if (damaged := damage(content, rng)) is None else (folder / name).write_bytes(damaged)
        with pytest.raises(QCompileError, match=name):
            load(folder)
        (folder / name).write_bytes(content)
    load(folder)


def test_every_bit_of_the_manifest_counts(folder):
    path = folder / "qcompile.json"
    content = path.read_bytes()
    for at in range(len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        with pytest.raises(QCompileError, match=r"qcompile\.json"):
            load(folder)


def test_a_newer_version_is_refused_by_name(folder):
    (folder / "qcompile.json").write_text('{"format": "qcompile", "version": 7, "layout": "unheard of"}')
    with pytest.raises(QCompileError, match=r"format version 7.*up to version 3\. Upgrade"):
        load(folder)


def test_a_folder_that_is_no_artifact_is_told_from_one_that_is_missing(tmp_path):
    with pytest.raises(QCompileError, match=r"it has no qcompile\.json"):
        load(tmp_path)
    with pytest.raises(QCompileError, match="no such folder"):
        load(tmp_path / "missing")


@pytest.mark.parametrize("name", ["../secret", "{outside}", "a/../../secret", "..\\secret", "", "graph.json"])
def test_a_path_that_leaves_the_folder_is_refused(folder, name):
    (secret := folder.parent / "secret").write_bytes((folder / "config.json").read_bytes())
    sign(folder, lambda data: data["files"][0].update(name=name.format(outside=secret)))
    with pytest.raises(QCompileError, match=r"inside the folder|used twice"):
        load(folder)


def test_a_pipe_is_not_read(folder):
    (folder / SHARD).unlink()
    os.mkfifo(folder / SHARD)
    with pytest.raises(QCompileError, match=f"{SHARD}: the file is missing"):
        load(folder)


def test_files_may_be_links_as_in_the_hubs_cache(pristine, tmp_path):
    for path in pristine.iterdir():
        (tmp_path / path.name).symlink_to(path)
    assert str(load(tmp_path)[0]) == str(load(pristine)[0])


def test_a_shard_cut_short_after_loading_is_an_error(folder):
    program = load(folder)[0]
    os.truncate(folder / SHARD, 100)
    with pytest.raises(QCompileError, match=f"{SHARD} has changed"):
        next(iter(program.constants())).load()


@pytest.mark.parametrize(
    "op",
    [
        "aten.from_file.default",
        "aten._print.default",
        "aten.save.default",
        "aten.add_.Tensor",
        "aten.add.out",
        "aten.add.str",
        "aten.add.__class__",
        "aten.mul",
        "prims.add.default",
        "os.system",
        "scalar.call",
        CODE,
    ],
)
def test_an_unknown_op_is_refused_by_name(folder, op):
    edit(folder, "graph.json", lambda data: first(data, "aten.mul.Tensor").update(op=op))
    with pytest.raises(QCompileError, match=r"graph\.json: node \d+: the op .* is not one that the format knows"):
        load(folder)


def test_the_vocabulary_holds_real_ops_and_all_of_qcompiles_own():
    assert [name for name in vocabulary._ATEN.split() if not hasattr(aten, name)] == []
    own = {name for name in qc if hasattr(ops, name) or getattr(qc, name).default in STATE_OPS}
    assert {"linear", "attention", "scan"} <= own == set(vocabulary._QCOMPILE.split())


GRAPH_FAULTS = {
    "keyword": lambda d: first(d, "aten.mul.Tensor").update(kwargs={CODE: 1}),
    "cannot take": lambda d: first(d, "aten.mul.Tensor")["args"].__setitem__(1, CODE),
    "the dtype": lambda d: first(d, "qcompile.embedding.default")["args"].__setitem__(2, {"dtype": CODE}),
    "the device": lambda d: first(d, "aten.arange.default")["kwargs"].update(device={"device": CODE}),
    r"matching regex.*nodes\[0\]\.type\.shape\[0\]": lambda d: d["nodes"][0]["type"]["shape"].__setitem__(0, CODE),
    "earlier node": lambda d: first(d, "aten.mul.Tensor")["args"].__setitem__(0, {"node": len(d["nodes"]) - 1}),
    "no constant -1": lambda d: first(d, "constant").update(constant=-1),
    "must have a type": lambda d: first(d, "aten.mul.Tensor").pop("type"),
    "no packed weight of 7 bits": lambda d: first(d, "qcompile.linear.default")["args"].__setitem__(
        slice(2, 2), [7, 16]
    ),
    "order of channels": lambda d: first(d, "qcompile.linear.default")["args"].__setitem__(3, {"node": 0}),
    "not those of its signature": lambda d: d["nodes"][0]["type"].update(dtype="int32"),
    "not the tensors": lambda d: d["outputs"].append(0),
    r"out of range, at \['outputs', 1\]": lambda d: d["outputs"].append(2**64),
    r"length <= 64 - at `\$\.nodes\[0\]": lambda d: d["nodes"][0]["type"].update(shape=[1] * 65),
    "unknown field `python`": lambda d: d.update(python=CODE),
    "unknown field `cls`": lambda d: d["signature"]["result"].update(cls=CODE),
    "unknown field `x`.*token_types": lambda d: d["signature"].update(token_types={"x": 1}),
    r"unknown field `\\x1b\\nx{100,200} - at `\$\.nodes\[0\]`": lambda d: d["nodes"][0].update(
        {"\x1b\n" + "x" * 9999: 1}
    ),
    "surrogate": lambda d: d.update({"\ud800": 1}),
    "missing required field `outputs`": lambda d: d.pop("outputs"),
    "got `bool`.*outputs": lambda d: d.update(outputs=[True]),
    r"shape\[1\]": lambda d: d["nodes"][0]["type"]["shape"].__setitem__(1, "s1\n"),
    "label_shift": lambda d: d["signature"]["language_model"].update(label_shift=2),
    "vocabulary": lambda d: d["signature"]["language_model"].update(vocabulary=0),
    "basis_changes": lambda d: d.update(basis_changes={"R1": -1}),
    "not a field's name": lambda d: d["signature"].update(
        result={"kind": "named_tuple", "keys": [CODE], "children": [{"kind": "tensor"}]}
    ),
}


@pytest.mark.parametrize("message", GRAPH_FAULTS)
def test_a_malformed_graph_is_refused(folder, message):
    edit(folder, "graph.json", GRAPH_FAULTS[message])
    with pytest.raises(QCompileError, match=rf"graph\.json: .*{message}"):
        load(folder)


PACKED_FAULTS = {
    "cannot have 9 bits": {"bits": 9},
    "in groups of 0": {"group_size": 0},
    "has the fields": {"window": 3},
    r"has the fields .*'table'": {"encoding": "table"},
    "its tensors are not codes, scales": {"extra": "model.norm.weight"},
    "scales cannot be torch.int32": {"scales": "order"},
    "its table does not hold": {"encoding": "table", "table": "model.norm.weight"},
}


@pytest.mark.parametrize("message", PACKED_FAULTS)
def test_a_packed_weight_that_its_encoding_cannot_have_is_refused(folder, message):
    def change(data):
        next(x["packed"] for x in data["constants"] if "packed" in x).update(PACKED_FAULTS[message])

    edit(folder, "constants.json", change)
    with pytest.raises(QCompileError, match=rf"constants\.json: constant \d+: .*{message}"):
        load(folder)


def test_a_packed_weight_that_names_no_encoding_is_known_by_its_tensors(folder):
    encodings = [constant.format for constant in load(folder)[0].constants()]
    edit(
        folder, "constants.json", lambda data: [x["packed"].pop("encoding") for x in data["constants"] if "packed" in x]
    )
    assert [constant.format for constant in load(folder)[0].constants()] == encodings


SHARD_FAULTS = {
    "has no tensor": lambda tensors: tensors.pop("model.norm.weight"),
    r"is float32\[47\], not float32\[48\]": lambda t: t.update({"model.norm.weight": torch.ones(47)}),
    r"is uint8\[1, 1\]": lambda t: t.update({"model.embed_tokens.weight:codes": torch.ones(1, 1, dtype=torch.uint8)}),
    "names one that does not exist": lambda tensors: tensors["order"].add_(1),
}


@pytest.mark.parametrize("message", SHARD_FAULTS)
def test_a_tensor_that_is_missing_or_does_not_fit_is_refused(folder, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SHARD).items()}
    SHARD_FAULTS[message](tensors)
    save_file(tensors, folder / SHARD)
    sign(folder)
    with pytest.raises(QCompileError, match=message):
        load(folder)


def test_names_that_hold_source_code_stay_text(folder):
    def rename(data):
        for node in data["nodes"]:
            node.update({"name": CODE} if "name" in node else {})
        data["signature"]["positional"][0] = data["signature"]["inputs"][0]["name"] = CODE

    edit(folder, "graph.json", rename)
    program = load(folder)[0]
    assert set(program.constants().values()) == {CODE}
    assert "mkdir" not in program.graph.python_code("self").src


@pytest.mark.parametrize("depth", [40, 200_000])
def test_nesting_is_limited(folder, depth):
    text = (folder / "graph.json").read_text()
    nested = '{"kind":"list","children":[' * depth + '{"kind":"tensor"}' + "]}" * depth
    (folder / "graph.json").write_text(re.sub(r'"result":\{"kind":"tensor"[^}]*\}', f'"result":{nested}', text))
    sign(folder)
    with pytest.raises(QCompileError, match="nested more than 64 deep"):
        load(folder)


@pytest.mark.parametrize(
    ("module", "limit"), [(graph, "MAX_NODES"), (manifest, "MAX_FILES"), (manifest, "MAX_FILE_BYTES")]
)
def test_sizes_are_limited(folder, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(QCompileError, match="over the limit of 3"):
        load(folder)


def test_a_report_from_a_later_version_may_hold_more(folder):
    edit(folder, "report.json", lambda data: (data.update(novelty=1), data["layers"][0].update(novelty=[])))
    assert load(folder)[0].report.layers[0].name == "lm_head"


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


WORDS = st.sampled_from([CODE, "", "s0", "input", "constant", "getitem", "scalar.pow", "aten.split.Tensor", "\ud800"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 130) | st.integers() | st.floats() | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["node", "dtype", "float", "complex", "size", "kind", CODE]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


@settings(
    max_examples=int(os.environ.get("QCOMPILE_FUZZ_EXAMPLES", 200)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(seed=st.integers(0, 2**32), value=VALUES)
def test_any_edit_is_refused_or_gives_a_program_whose_source_is_clean(pristine, folder, seed, value):
    rng = random.Random(seed)
    name = rng.choice(["graph.json"] * 6 + ["constants.json"] * 2 + ["report.json"])
    data = json.loads((pristine / name).read_text())
    everywhere = list(places(data))
    (parent, key), (other, other_key) = rng.choice(everywhere), rng.choice(everywhere)
    alike = [container[k] for container, k in everywhere if k == key]
    parent[key] = json.loads(json.dumps(rng.choice([value, value, other[other_key], rng.choice(alike)])))
    if rng.random() < 0.15:
        del parent[key]
    (folder / name).write_text(json.dumps(data))
    sign(folder)
    try:
        program = load(folder)[0]
    except QCompileError as error:
        assert ".json" in str(error) and len(str(error)) < 1000
    else:
        source = program.graph.python_code("self").src
        compile(source, "graph", "exec")
        assert "mkdir" not in source and program.report.summary()
        for constant in program.constants():
            assert constant.float().shape == constant.type.shape
    finally:
        shutil.copy(pristine / name, folder / name)
