"""A session for a model whose graph has several phases (`ir/phases.py`), each with an ordinary step.

A new phase changes the states of earlier tokens too, so the text is run again.
"""

from collections.abc import Callable

from torch import Tensor

from qcompile.runtime.session import Session, Step


class PhasedSession(Session):
    """Keeps the text, and a session for its present phase. `step_at` gives the step for a highest position.

    On a GPU, reading a position would wait for the device. So a call with one token is taken to be no more than one
    position further on, as in `generate`.
    """

    def __init__(
        self, step_at: Callable[[int], Step], open: Callable[[Step, int, int], Session], batch: int, capacity: int
    ) -> None:
        super().__init__(batch, capacity, step_at(0).device)
        self._step_at, self._open = step_at, open
        self._text = self.mask.new_empty(2, batch, capacity)  # the tokens, and their positions
        self._highest, self._step, self._session = -1, step_at(0), open(step_at(0), batch, capacity)

    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        start, end, step, session = self.length, self.length + tokens.shape[1], self._step, self._session
        is_next = start and end - start == 1 and tokens.device.type != "cpu"
        highest = max(self._highest, self._highest + 1 if is_next else int(positions.max()))
        self._text[0, :, start:end], self._text[1, :, start:end] = tokens, positions
        while step.end_position is not None and highest >= step.end_position:
            step = self._step_at(step.end_position)
        if step is not self._step:
            start, session = 0, self._open(step, self.batch, self.capacity)
        mask = self.mask[:, start:end] if self.is_padded else None
        logits = session.advance(self._text[0, :, start:end], self._text[1, :, start:end], mask)
        self._highest, self._step, self._session = highest, step, session
        return logits
