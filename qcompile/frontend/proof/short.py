"""A dry run's proof, on the model and its graph with the repeated blocks cut out of both.

A plan needs only to know whether the graph serves every call. One block of each kind shows that, in a fraction of the
time. If anything at all comes of these trials, the whole proof runs, so a wrong cut costs only time.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from qcompile.errors import QCompileError
from qcompile.frontend.blocks import repeated_blocks, skipping
from qcompile.frontend.capture import Captured, capture_empty_language_model, is_transformers
from qcompile.frontend.proof.language import prove_language_model
from qcompile.ir.nodes import packet_of, remove_dead
from qcompile.ir.ops import aten
from qcompile.ir.program import Program, is_constant, is_tensor, type_of

# Blocks that choose, as among experts, are all kept. Rounding may tip a choice in any of them.
_CHOICES = (aten.topk, aten.sort, aten.argsort, aten.argmax, aten.max)


def briefly_proved(model: Any) -> Captured:
    """Capture a causal language model, and prove as much of it as a plan needs. The result must not be run."""
    program = capture_empty_language_model(model)
    short, refusals = program.copy(), list[str]()
    if is_transformers(model) and (cut := _cut_repeats(short, repeated_blocks(model, {}))):
        with suppress(QCompileError), skipping(model, cut):
            if not prove_language_model(model, short, refusals) and not refusals:
                program.signature = short.signature
                why = "this is a dry run, so it checked one block of each kind. The real run checks them all"
                program.report.skip(f"the proof of {len(cut)} repeated blocks", why)
                return Captured(program, [], [], unproved=1 - len(short.graph.nodes) / len(program.graph.nodes))
    return Captured(program, [], [], prove_language_model(model, program))


def _cut_repeats(program: Program, repeats: dict[str, str]) -> dict[str, str]:
    """Bypass each of the `repeats` whose ops are those of an earlier block too, and return the ones that are gone."""
    blocks, nodes = {*repeats, *repeats.values()}, defaultdict[str, list[Node]](list)
    for node in (x for x in program.graph.nodes if "size" not in x.meta):  # any block may use another's sizes
        path = node.meta.get("origin", "").partition(",")[0]
        while path and path not in blocks:
            path = path.rpartition(".")[0]
        if path:
            nodes[path].append(node)
    seen, cut = set[Hashable](), {}
    for block, own in nodes.items():
        ops = tuple((x.target, str(map_arg((x.args, x.kwargs), lambda _: None))) for x in own)
        chooses = any(packet_of(x) in _CHOICES for x in own)
        if block in repeats and ops in seen and not chooses and _bypass(own):
            cut[block] = repeats[block]
        seen.add(ops)
    remove_dead(program.graph)
    return cut


def _bypass(block: Sequence[Node]) -> bool:
    """Give the users of a block's one result its one input of that type, if it has such."""
    inside = set(block)
    results = [x for x in block if any(user not in inside and "size" not in user.meta for user in x.users)]
    if len(results) != 1 or not is_tensor(results[0]):
        return False
    inputs = {x for node in block for x in node.all_input_nodes if x not in inside and not is_constant(x)}
    if len(alike := [x for x in inputs if is_tensor(x) and type_of(x) == type_of(results[0])]) != 1:
        return False
    results[0].replace_all_uses_with(alike[0])
    return True
