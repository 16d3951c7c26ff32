"""The private names of torch and transformers: each still exists, and only the two modules made for them use any."""

import ast
import pkgutil
from pathlib import Path

import pytest
import torch
import transformers
from models import language_model
from tokenizer import tiny_tokenizer
from torch import nn

from qcompile.system import torch_private, transformers_private

ROOT = Path(__file__).parent.parent
HOMES = [Path(torch_private.__file__), Path(transformers_private.__file__)]
MOVED = "is gone from the installed version. Find where it went, and change {}."


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def nodes_of(source):
    return list(ast.walk(ast.parse(source)))


def imports_of(nodes):
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    named = [f"{x.module}.{alias.name}" for x in nodes if isinstance(x, ast.ImportFrom) for alias in x.names]
    return [name for name in plain + named if name.partition(".")[0] in ("torch", "transformers")]


@pytest.fixture(scope="module")
def their_attributes():
    """The private attributes of the kinds of object that qcompile handles."""
    from torch._dynamo import eval_frame

    model = language_model("llama", num_hidden_layers=1)
    compiled = [torch.compile(x, backend="eager") for x in (nn.Identity(), lambda: None)]
    storage, op = torch.UntypedStorage(1), torch.ops.aten.add.Tensor
    objects = [model, model.config, torch.ones(1), storage, op, torch.compiler, eval_frame, *compiled]
    objects += [transformers.AutoModel, tiny_tokenizer(), torch.fx.Graph().placeholder("x")]
    objects += [torch.compiler.assume_constant_result(lambda: None)]
    names = {name for x in objects for name in (*dir(x), *getattr(x, "_modules", ())) if is_private(name)}
    return names - {"_handle"}  # which is also a documented attribute of ctypes


def private_uses(source, attributes):
    nodes = nodes_of(source)
    found = [name for name in imports_of(nodes) if any(map(is_private, name.split(".")))]
    assigned = {ast.unparse(x) for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            path = ast.unparse(node)
            is_ours = path.startswith("self.") and (path in assigned or not hasattr(nn.Module(), node.attr))
            if path.startswith(("torch.", "transformers.")) or (node.attr in attributes and not is_ours):
                found.append(path)
        elif isinstance(node, ast.Constant) and node.value in attributes:
            found.append(node.value)
    return found


@pytest.mark.parametrize("name", torch_private.NAMES)
def test_a_name_of_torch_still_exists(name):
    try:
        pkgutil.resolve_name(torch_private.NAMES[name])
    except (ImportError, AttributeError):
        pytest.fail(f"{torch_private.NAMES[name]} {MOVED.format('torch_private.NAMES')}")


@pytest.mark.parametrize("home", HOMES, ids=lambda home: home.stem)
def test_every_import_and_attribute_still_exists(home, their_attributes):
    nodes = nodes_of(home.read_text())
    for name in imports_of(nodes):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            pytest.fail(f"{name} {MOVED.format(home.name)}")
    used = {x.attr for x in nodes if isinstance(x, ast.Attribute) and ast.unparse(x.value) != "self"}
    used |= {x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str)}
    for name in (name for name in used if is_private(name) and not hasattr(torch.ops.aten, name)):
        assert name in their_attributes, f"The attribute {name} {MOVED.format(home.name)}"


def test_the_names_that_are_only_compared_still_exist():
    assert torch.cond.__globals__["__name__"].startswith(torch_private.HIGHER_ORDER_PACKAGE)
    pkgutil.resolve_name("transformers.integrations.moe")  # which registers the op
    assert pkgutil.resolve_name(f"torch:ops.{transformers_private.GROUPED_MM_FALLBACK}")


def test_no_other_module_uses_a_private_name(their_attributes):
    files = {path.resolve() for folder in ("qcompile", "passes", "codegen") for path in (ROOT / folder).rglob("*.py")}
    uses = {path: private_uses(path.read_text(), their_attributes) for path in files if "_private" not in path.name}
    assert {str(path.relative_to(ROOT)): names for path, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    "source", ["import torch._dynamo", "from torch import _C", "torch._new", "x._version", "getattr(x, '_orig_mod')"]
)
def test_the_search_finds_each_kind_of_use(source, their_attributes):
    assert private_uses(source, their_attributes)
