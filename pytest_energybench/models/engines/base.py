"""What every engine offers: a way to fit prompts to its model, and a pass over them that can be measured."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompts import Prompt
from pytest_energybench.models.lengths import CountTokens, cut_to_fit, room_for_prompt, synthetic_prompt


@dataclasses.dataclass(frozen=True)
class Reply:
    output_tokens: int
    input_tokens: int | None
    content: str | list[int] | None
    """Text or token ids, whichever the engine gives."""
    sent_s: float
    done_s: float
    first_token_s: float | None = None


Pass = Callable[[], list[Reply]]


class Engine:
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.context_length = config.context_length
        self.prompts_cut = 0
        # Each of these goes into the record under the same name.
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.details: dict[str, Any] = {}
        self.versions: dict[str, str] = {}

    def warm_up_size(self, prompts: int) -> int:
        """How many of a pass's prompts make one batch."""
        return self.config.batch_size

    def counter(self) -> CountTokens | None:
        """Counts a prompt's tokens as the model receives it. None if nothing here can."""
        raise NotImplementedError

    def prepare(self, prompts: Sequence[Prompt], *, warm_up: bool = False) -> Pass:
        """Does all that is to stay outside the measurement, and returns the rest."""
        raise NotImplementedError

    def check_fields(self, prompts: Sequence[Prompt]) -> None:
        """Raise for a request's field that this engine would leave out, since the work would then be other work."""

    def why_no_phases(self, prompts: Sequence[Prompt]) -> str | None:
        """Why a pass of one token for each prompt would not be the prefill of a full pass, if so."""
        return None

    def review(self, replies: Sequence[Reply]) -> list[str]:
        """Warnings about one pass."""
        return []

    def close(self) -> None:
        pass

    def room(self, max_new_tokens: int) -> int | None:
        """The most tokens that a prompt with such a reply may have."""
        return room_for_prompt(self.context_length, max_new_tokens) if self.context_length else None

    def fit(self, prompt: Prompt) -> Prompt:
        room = self.room(prompt.max_new_tokens)
        # No token is shorter than a byte, which spares most prompts a count. The rest allows for a template.
        if room is None or len(prompt.text.encode()) + 8 + 256 * len(prompt.messages) <= room:
            return prompt
        if (count := self.counter()) is None:
            raise EnergybenchError("Cutting prompts to context_length takes a tokenizer. Set `tokenizer`.")
        if count(prompt) <= room:
            return prompt
        self.prompts_cut += 1
        return self.cut(prompt, room, count)

    def cut(self, prompt: Prompt, room: int, count: CountTokens) -> Prompt:
        return cut_to_fit(prompt, room, count)

    def synthetic_prompts(self, input_len: int) -> list[Prompt]:
        config = self.config
        room = self.room(config.max_new_tokens)
        if room is not None and input_len > room:
            raise EnergybenchError(
                f"input_len is {input_len}, but the model's context of {self.context_length} tokens has room for "
                f"{room} with a reply of {config.max_new_tokens}. Lower input_len or output_len."
            )
        count = self.counter()
        if count is None:
            self.notes.append(f"With no tokenizer, each prompt is {input_len} words. Set `tokenizer` to make it exact.")

        def shape(text: str) -> Prompt:
            prompt = Prompt(text, config.max_new_tokens)
            return prompt.as_chat() if config.chat else prompt

        count = count or (lambda _: input_len)
        return [synthetic_prompt(config.random_seed, index, input_len, shape, count) for index in range(int(config.n))]
