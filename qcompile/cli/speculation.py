"""The flags of `generate`, `chat` and `serve` for speculative decoding."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from qcompile.cli.flags import RecipeFlags, RunFlags
from qcompile.errors import QCompileError, located_at


@dataclass(frozen=True)
class SpeculationFlags:
    """They have the names of `generate`'s arguments."""

    prompt_lookup_num_tokens: Annotated[
        int | None,
        typer.Option(min=0, help="The length of drafts from the text itself; 0 is off. Default: whatever pays."),
    ] = None
    assistant_model: Annotated[
        str | None, typer.Option(metavar="MODEL_OR_DIR", help="A smaller model with the same tokenizer, to draft with.")
    ] = None
    num_assistant_tokens: Annotated[int | None, typer.Option(min=1, help="The most that it drafts at a time.")] = None

    def arguments(self, run: RunFlags) -> dict[str, Any]:
        """The arguments of `generate`, with the assistant loaded."""
        given = {name: x for name, x in dataclasses.asdict(self).items() if x is not None}
        if self.assistant_model is not None:
            from qcompile.cli.subject import open_subject

            with located_at("--assistant-model"):
                given["assistant_model"] = open_subject(self.assistant_model, RecipeFlags(), run).build()
        elif self.num_assistant_tokens:
            raise QCompileError("--num-assistant-tokens needs --assistant-model.")
        return given
