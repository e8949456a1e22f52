"""Generation by the function that a user's `@engine` returns."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.models.engines.base import Engine, Pass, Reply
from pytest_energybench.models.engines.pretrained import Tokenizer
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Prompt
from pytest_energybench.models.lengths import CountTokens
from pytest_energybench.system.clock import now_s

__tracebackhide__ = True  # a fault in an engine is shown from the user's own code
_LENGTH_PARAMETERS = ("max_new_tokens", "max_tokens")
_WARM_UP_PROMPTS = 8  # for an engine that is given all the prompts at once, and batches them itself
_ENCODED_AGAIN = "The engine returned only text, so its tokens were counted by encoding that again."
_WHAT_TO_RETURN = (
    "For each prompt, return its output token ids, their number, or {'output_tokens': ..., 'input_tokens': ..., "
    "'text': ...}. Text alone will do if the config names a `tokenizer`."
)


class PromptText(str):
    """A prompt as an `@engine` receives it: its text, with the rest of its line as attributes."""

    max_new_tokens: int
    messages: list[dict[str, Any]]
    fields: dict[str, Any]

    @classmethod
    def of(cls, prompt: Prompt) -> Self:
        text = cls(prompt.text)
        text.max_new_tokens, text.messages = prompt.max_new_tokens, list(prompt.messages)
        text.fields = prompt.fields
        return text

    def __repr__(self) -> str:
        """Show no prompt, as pytest prints the arguments of an engine that fails, and one may be private."""
        return f"<prompt of {len(self):,} characters>"

    @property
    def text(self) -> str:
        return str(self)


class UserEngine(Engine):
    def __init__(self, config: ModelConfig, name: str, generate: Any) -> None:
        super().__init__(config)
        self._name = name
        self._generate: Any = generate if callable(generate) else getattr(generate, "generate", None)
        if not callable(self._generate):
            raise EnergybenchError(
                f"@engine {name} returned {generate!r:.60}. It should set up, and return a function generate(prompts)."
            )
        signature = inspect.signature(self._generate)
        parameters = list(signature.parameters)
        self._takes_one = parameters[:1] == ["prompt"]
        self._length_parameter = next((name for name in parameters[1:] if name in _LENGTH_PARAMETERS), None)
        try:
            signature.bind([], **self._length_argument(1))
        except TypeError:
            raise EnergybenchError(
                f"The function that @engine {name} returned takes {signature}. It should take (prompts) or "
                "(prompt), and may take max_new_tokens after that."
            ) from None
        self._batch_size = (
            1 if self._takes_one else config.batch_size if "batch_size" in config.model_fields_set else None
        )

    def warm_up_size(self, prompts: int) -> int:
        return self._batch_size or min(_WARM_UP_PROMPTS, math.ceil(prompts / _WARM_UP_PROMPTS))

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        name = self.config.tokenizer or (self.config.model if self.config.synthetic else None)
        return Tokenizer(name) if name else None

    def counter(self) -> CountTokens | None:
        return self._tokenizer.count if self._tokenizer else None

    def as_text(self, content: str | list[int]) -> str | None:
        if isinstance(content, list) and self._tokenizer:
            return self._tokenizer.decode(content)
        return super().as_text(content)

    def check_fields(self, prompts: Sequence[Prompt]) -> None:
        if names := sorted({name for prompt in prompts for name in prompt.fields}):
            self.notes.append(
                f"The prompts have {', '.join(names)}, which count only if the engine reads `prompt.fields`. "
                "See that it does."
            )
        if any(prompt.has_media for prompt in prompts):
            self.notes.append(
                "The prompts have images or audio, which count only if the engine reads `prompt.messages`. "
                "See that it does."
            )

    def close(self) -> None:
        self._generate = None  # with all that it holds on the card

    def why_no_phases(self, prompts: Sequence[Prompt]) -> str | None:
        if self._batch_size is None and len(prompts) > 1:
            return "the engine is given all its prompts at once, so requests may overlap (set batch_size)"
        [reply] = self.prepare([dataclasses.replace(prompts[0], max_new_tokens=1)])()
        return None if reply.output_tokens == 1 else "the engine does not stop at a prompt's max_new_tokens of 1"

    def prepare(self, prompts: Sequence[Prompt], *, warm_up: bool = False) -> Pass:
        count = self.counter()
        batches = [
            ([PromptText.of(prompt) for prompt in batch], [count(prompt) if count else None for prompt in batch])
            for batch in self._batches(prompts)
        ]
        return lambda: [reply for texts, input_tokens in batches for reply in self._call(texts, input_tokens)]

    def _batches(self, prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
        """Split the prompts into the function's calls.

        A function that takes one length for all its prompts is given those of one length together.
        """
        for _, run in itertools.groupby(prompts, lambda prompt: self._length_parameter and prompt.max_new_tokens):
            while batch := list(itertools.islice(run, self._batch_size)):
                yield batch

    def _length_argument(self, max_new_tokens: int) -> dict[str, int]:
        return {self._length_parameter: max_new_tokens} if self._length_parameter else {}

    def _call(self, texts: list[PromptText], input_tokens: list[int | None]) -> Iterator[Reply]:
        length = self._length_argument(texts[0].max_new_tokens)
        sent_s = now_s()
        returned = [self._generate(texts[0], **length)] if self._takes_one else self._generate(list(texts), **length)
        returned = _plain(returned)
        is_list = isinstance(returned, Iterable) and not isinstance(returned, str | Mapping)
        outputs = list(returned) if is_list else []
        done_s = now_s()
        if len(outputs) != len(texts):
            found = f"{len(outputs)} replies" if is_list else _in_outline(returned)
            raise EnergybenchError(f"@engine {self._name} returned {found} for {len(texts)} prompts. {_WHAT_TO_RETURN}")
        for output, counted in zip(outputs, input_tokens, strict=True):
            output_tokens, reported, content = self._read(output)
            yield Reply(output_tokens, counted if reported is None else reported, content, sent_s, done_s)

    def _read(self, output: Any) -> tuple[int, int | None, str | list[int] | None]:
        output = _plain(output)
        input_tokens = text = None
        tokens = output
        if isinstance(output, str):
            text, tokens = output, None
        elif not isinstance(output, int | list):
            input_tokens = _field(output, "input_tokens", "prompt_token_ids", "prompt_tokens")
            reply = (_field(output, "outputs") or [output])[0]  # vLLM's RequestOutput
            text, tokens = _field(reply, "text"), _field(reply, "token_ids", "output_tokens", "completion_tokens")
        if tokens is None and isinstance(text, str) and self._tokenizer:
            tokens = self._tokenizer.encode_bare(text)
            if _ENCODED_AGAIN not in self.notes:
                self.notes.append(_ENCODED_AGAIN)
        if (output_tokens := _how_many(tokens)) is None:
            raise EnergybenchError(
                f"@engine {self._name} returned {_in_outline(output)}, whose tokens cannot be counted. "
                f"{_WHAT_TO_RETURN}"
            )
        return output_tokens, _how_many(input_tokens), tokens if isinstance(tokens, list) else text


def _in_outline(value: Any) -> str:
    """What an engine returned, without the model's words."""
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {list(value)!r:.60}"
    return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"


def _plain(value: Any) -> Any:
    """Tensors, arrays and tuples as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) and not hasattr(value, "_fields") else value


def _field(output: Any, *names: str) -> Any:
    values = (output.get(name) if isinstance(output, Mapping) else getattr(output, name, None) for name in names)
    return _plain(next((value for value in values if value is not None), None))


def _how_many(tokens: Any) -> int | None:
    if isinstance(tokens, list):
        return len(tokens) if all(type(token) is int for token in tokens) else None
    return tokens if type(tokens) is int and tokens >= 0 else None
