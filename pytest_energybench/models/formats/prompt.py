"""One request to a model, whichever file it came from."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

Item = TypeVar("Item")
Message = dict[str, Any]
"""As in OpenAI's chat API. Its `content` is a text, or where it has images or audio, a list of parts."""


class Outline(NamedTuple):
    """A prompt whose text is still to be made, once the tokenizer is known."""

    input_len: int
    blocks: tuple[str, ...] = ()
    """A trace's `hash_ids`. Prompts begin alike for as long as these do."""


class Timing(NamedTuple):
    """When a line says that its request was sent."""

    place: str = ""
    timestamp: Any = None
    """As it was written, since it is read only for a replay."""
    timestamp_unit: str | None = None
    """Where the line's form shows it."""
    session: str | None = None
    """The requests of a session are sent in order, each once the one before is answered."""
    delay_s: float = 0.0
    """After that answer."""
    has_history: bool = False
    """Whether the assistant's messages are blanks, which stand for the replies to the session's earlier requests."""
    earlier_lengths: Sequence[int] = ()
    """The `max_new_tokens` of those requests, once a server is to fill the blanks."""
    lap: int = 0
    """How often the pass has been through all its prompts before this one."""


class SoFar(Sequence[Item]):
    """A growing list as it is now. A conversation's turns share one, so that memory grows in step with its length."""

    def __init__(self, growing: list[Item]) -> None:
        self._growing, self._length = growing, len(growing)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        return itertools.islice(self._growing, self._length)

    def __getitem__(self, place: Any) -> Any:
        return tuple(self)[place] if isinstance(place, slice) else self._growing[range(self._length)[place]]


@dataclasses.dataclass(frozen=True)
class Prompt:
    plain_text: str
    """Of a prompt that has no messages."""
    max_new_tokens: int
    messages: Sequence[Message] = ()
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The rest of its request that changes the work, such as `tools`."""
    outline: Outline | None = None
    timing: Timing = dataclasses.field(default=Timing(), compare=False)

    @classmethod
    def of_messages(cls, messages: Sequence[Message], max_new_tokens: int) -> Prompt:
        return cls("", max_new_tokens, tuple(messages))

    @property
    def text(self) -> str:
        """With messages, their texts joined."""
        return "\n\n".join(map(text_of, self.messages)) if self.messages else self.plain_text

    @property
    def has_media(self) -> bool:
        return any(isinstance(message["content"], list) for message in self.messages)

    def as_chat(self) -> Prompt:
        if self.messages:
            return self
        return dataclasses.replace(self, plain_text="", messages=({"role": "user", "content": self.text},))

    def with_texts(self, changed: Callable[[str], str]) -> Prompt:
        """The prompt with each of its texts changed. Images and audio stay as they are."""

        def with_text(content: str | list[dict[str, Any]]) -> object:
            if isinstance(content, str):
                return changed(content)
            return [{**part, "text": changed(part["text"])} if "text" in part else part for part in content]

        messages = tuple({**message, "content": with_text(message["content"])} for message in self.messages)
        return dataclasses.replace(self, plain_text=changed(self.plain_text), messages=messages)

    def opened_with(self, opening: str, place: int = 0) -> Prompt:
        """The prompt with these words before its text, or before the message at that place."""
        if not self.messages:
            return dataclasses.replace(self, plain_text=opening + self.plain_text)
        messages, content = list(self.messages), self.messages[place]["content"]
        opened = opening + content if isinstance(content, str) else [{"type": "text", "text": opening}, *content]
        messages[place] = {**messages[place], "content": opened}
        return dataclasses.replace(self, messages=tuple(messages))


def shortest_prompt(is_chat: bool) -> Prompt:
    """One word, with a reply of one token, to find out how a server behaves."""
    prompt = Prompt("Hello", 1)
    return prompt.as_chat() if is_chat else prompt


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
