"""What every engine offers: a way to fit prompts to its model, and a pass over them that can be measured."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.estimation.observations import Fault
from pytest_energybench.measure.task import MeterTap
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Outline, Prompt
from pytest_energybench.models.lengths import CountTokens, block_len_of, cut_to_fit, room_for_prompt, synthetic_prompt


@dataclasses.dataclass(frozen=True)
class Reply:
    output_tokens: int
    input_tokens: int | None
    content: str | list[int] | None
    """Text or token ids, whichever the engine gives."""
    sent_s: float
    done_s: float
    token_s: Sequence[float] = ()
    """When each streamed piece of it came. A piece may hold several tokens."""
    cached_tokens: int | None = None
    queued_s: float = 0.0
    """How long it waited to be sent after it was due, for a limit on concurrency."""
    late_s: float = 0.0
    """How long it then waited for the client."""
    answer: str = ""
    """What a conversation sends back: the text without its reasoning."""

    @property
    def due_s(self) -> float:
        return self.sent_s - self.late_s - self.queued_s

    @property
    def latency_s(self) -> float:
        """From when it was due, so that a wait to be sent counts."""
        return self.done_s - self.due_s

    @property
    def is_empty(self) -> bool:
        return not self.output_tokens or self.content == ""

    @property
    def first_token_s(self) -> float | None:
        return self.token_s[0] if self.token_s else None


Pass = Callable[[], list[Reply]]


def mean_latency_s(replies: Sequence[Reply]) -> float:
    return statistics.fmean(reply.latency_s for reply in replies)


class Fullest(NamedTuple):
    """The request that leaves the least of the context free."""

    prompt: Prompt
    free_tokens: int


class Engine:
    is_greedy = True
    alters_prompts = False
    """Whether a pass puts words of its own before them."""
    is_repeatable = False
    """Whether `plain_replies` is known to give the same each time. Otherwise that is tested."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.tap = MeterTap()
        self.context_length = config.context_length
        self.prompts_cut = 0
        self.fullest: Fullest | None = None
        """Of those that were counted, and that fill over half of it."""
        # Each of these goes into the record under the same name.
        self.faults: list[Fault] = []
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.details: dict[str, Any] = {}
        self.versions: dict[str, str] = {}

    @property
    def gives_plain_replies(self) -> bool:
        """Whether a pass's replies are greedy ones to the prompts as they stand, and so show the model's quality."""
        return self.is_greedy and not self.alters_prompts

    def warm_up_size(self, prompts: int) -> int:
        """How many of a pass's prompts make one batch."""
        return self.config.batch_size

    def counter(self) -> CountTokens | None:
        """Counts a prompt's tokens as the model receives it. None if nothing here can."""
        raise NotImplementedError

    def prepare(self, prompts: Sequence[Prompt], *, warm_up: bool = False) -> Pass:
        """Does all that is to stay outside the measurement, and returns the rest."""
        raise NotImplementedError

    def plain_replies(self, prompts: Sequence[Prompt]) -> list[Reply]:
        """Greedy replies, unmeasured."""
        return self.prepare(prompts, warm_up=True)()

    def as_text(self, content: str | list[int]) -> str | None:
        return content if isinstance(content, str) else None

    def check_fields(self, prompts: Sequence[Prompt]) -> None:
        """Raise for a request's field that this engine would leave out, since the work would then be other work."""

    def steady_span(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> tuple[float, float] | None:
        """The part of a pass between its ramp-up and its drain. None if it has no such part."""
        return None

    def why_no_phases(self, prompts: Sequence[Prompt]) -> str | None:
        """Why a pass of one token for each prompt would not be the prefill of a full pass, if so."""
        return None

    def review(self, prompts: Sequence[Prompt], replies: Sequence[Reply], busy_share: float) -> list[Fault | str]:
        """The faults and warnings of one pass, for `busy_share` of which this thread ran or waited for a core."""
        return []

    def close(self) -> None:
        pass

    def room(self, max_new_tokens: int) -> int | None:
        """The most tokens that a prompt with such a reply may have."""
        return room_for_prompt(self.context_length, max_new_tokens) if self.context_length else None

    def fit(self, prompt: Prompt, spoken_for: int = 0) -> Prompt:
        """The prompt, cut if it leaves no room for its reply and for `spoken_for` tokens more."""
        room = self.room(prompt.max_new_tokens)
        if room is None or _is_surely_within(prompt, room := room - spoken_for):
            return prompt
        if (tokens := self._count(prompt)) <= room:
            return self._noted(prompt, room - tokens)
        self.prompts_cut += 1
        return self._noted(self.cut(prompt, room, self._count), 0)

    def fits(self, prompt: Prompt, room: int) -> bool:
        return _is_surely_within(prompt, room) or (room > 0 and self._count(prompt) <= room)

    def _count(self, prompt: Prompt) -> int:
        if (count := self.counter()) is None:
            raise EnergybenchError("Cutting prompts to context_length takes a tokenizer. Set `tokenizer`.")
        return count(prompt)

    def cut(self, prompt: Prompt, room: int, count: CountTokens) -> Prompt:
        return cut_to_fit(prompt, room, count)

    def written(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """The prompts, each fitted to the context, and with a text made to measure for each outline."""
        block_len, self.prompts_cut, self.fullest = block_len_of(prompts), 0, None
        return [
            self._made(prompt, prompt.outline, index, block_len) if prompt.outline else self.fit(prompt)
            for index, prompt in enumerate(prompts)
        ]

    def _made(self, prompt: Prompt, outline: Outline, index: int, block_len: int) -> Prompt:
        config, input_len, room = self.config, outline.input_len, self.room(prompt.max_new_tokens)
        if room is not None and input_len > room:
            if config.synthetic:
                raise EnergybenchError(
                    f"input_len is {input_len}, but the model's context of {self.context_length} tokens has room for "
                    f"{room} with a reply of {prompt.max_new_tokens}. Lower input_len or output_len."
                )
            input_len, self.prompts_cut = room, self.prompts_cut + 1
        if (count := self.counter()) is None and not index:
            self.notes.append("With no tokenizer, a prompt's length is in words. Set `tokenizer` to make it exact.")

        def shape(text: str) -> Prompt:
            made = dataclasses.replace(prompt, plain_text=text, outline=outline._replace(input_len=input_len))
            return made.as_chat() if config.chat else made

        count = count or (lambda _: input_len)
        made = synthetic_prompt(config.random_seed, index, input_len, shape, count, outline.blocks, block_len)
        return made if room is None else self._noted(made, room - input_len)

    def _noted(self, prompt: Prompt, free_tokens: int) -> Prompt:
        if free_tokens < (self.fullest.free_tokens if self.fullest else (self.context_length or 0) / 2):
            self.fullest = Fullest(prompt, free_tokens)
        return prompt


def _is_surely_within(prompt: Prompt, room: int) -> bool:
    """No token is shorter than a byte, which spares most prompts a count. The rest allows for a template."""
    return not prompt.has_media and len(prompt.text.encode()) + 8 + 256 * len(prompt.messages) <= room
