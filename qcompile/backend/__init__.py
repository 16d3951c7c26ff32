"""The backend for `torch.compile(model, backend="qcompile", options={...})`.

Dynamo hands over one graph for each shape and each stretch between graph breaks, with the parameters as inputs, and
shares it among all instances of a class. So the work waits for a call, which brings the weights: `graph` makes a
program of the graph, `assign` gives each of its layers the weight that was quantized for it once, and it is bound
like any other.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx, nn

from qcompile.backend.reports import report
from qcompile.backend.runner import Runner
from qcompile.system.torch_private import DYNAMO_SETTINGS

__all__ = ["backend", "report"]


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[object], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Sequence[Tensor]]:
    """The backend's entry point. Options are checked at the first call, where an error reaches the caller unwrapped."""
    # After 8 graphs for a function Dynamo runs it as written, in float, and threads that bring one new shape together
    # each add a graph. Only the default limit is lifted, so a user's own holds.
    DYNAMO_SETTINGS["recompile_limit"].default = DYNAMO_SETTINGS["accumulated_recompile_limit"].default
    if not any(isinstance(x, nn.Parameter) and x.ndim > 1 for x in example_inputs):
        return graph.forward
    return Runner(graph, example_inputs, options, mode).run
