"""Find the blocks of a model that only repeat an earlier one. A graph without them is far quicker to capture."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

_FEW = 4  # a list of this many blocks is kept whole


def repeated_blocks(model: nn.Module, traits: Mapping[str, Hashable]) -> dict[str, str]:
    """Map each block that shows nothing new to the first that is built like it.

    `traits` are what else to tell layers apart by, such as their schemes. A block is kept for each that is new.
    """
    from transformers import GradientCheckpointingLayer

    found = {}
    for path, blocks in model.named_modules():
        is_list = isinstance(blocks, nn.ModuleList) and len(blocks) > _FEW
        if not is_list or not all(isinstance(block, GradientCheckpointingLayer) for block in blocks.children()):
            continue
        firsts, seen = dict[Hashable, str](), set[Hashable]()
        for index, block in blocks.named_children():
            name, kind = f"{path}.{index}", _structure(block)
            first = firsts.setdefault(kind, name)
            own = {(kind, x, traits.get(f"{name}.{x}".removesuffix(".weight"))) for x, _ in block.named_parameters()}
            if own and own <= seen:
                found[name] = first
            seen |= own
    return found


def _structure(block: nn.Module) -> Hashable:
    """A block's modules, their switches and their parameters' shapes. Its numbers are left out, as one is its index."""
    switches = (
        (name, type(module), *((key, x) for key, x in vars(module).items() if isinstance(x, bool | str)))
        for name, module in block.named_modules()
    )
    return frozenset(switches), frozenset((name, x.shape) for name, x in block.named_parameters())


@contextmanager
def skipping(model: nn.Module, skipped: Mapping[str, str]) -> Iterator[None]:
    """Within this, each of the `skipped` blocks has no parameters, and returns what the block before it did."""
    with ExitStack() as undo:
        for path in {name.rpartition(".")[0] for name in skipped}:
            results: list[Any] = []
            for index, block in model.get_submodule(path).named_children():
                if f"{path}.{index}" not in skipped:
                    hook = block.register_forward_hook(lambda _, args, result, kept=results: kept.append(result))
                    undo.callback(hook.remove)
                    continue
                vars(block)["forward"] = lambda *args, kept=results, **kwargs: kept[-1]
                undo.callback(vars(block).pop, "forward")
                for module in block.modules():
                    for name, parameter in list(module.named_parameters(recurse=False)):
                        module.register_parameter(name, None)
                        undo.callback(module.register_parameter, name, parameter)
        yield
