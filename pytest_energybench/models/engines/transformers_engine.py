"""Generation with transformers, in padded batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.estimation.observations import Fault
from pytest_energybench.models.engines.base import Engine, Pass, Reply
from pytest_energybench.models.engines.pretrained import (
    TEMPLATE_FIELDS,
    LoadedModel,
    context_length_in,
    generation_settings,
    import_transformers,
)
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Prompt
from pytest_energybench.models.lengths import CountTokens
from pytest_energybench.system import device as devices
from pytest_energybench.system.clock import now_s

_NO_REAL_LIMIT = 10**9  # a tokenizer with no limit reports 1e30
_SHORT_CHARACTERS = 2500  # unmeasured prompts with no more than this in all are one batch


@dataclasses.dataclass(frozen=True)
class _CutPrompt(Prompt):
    """A prompt that is too long for the context.

    Cut in tokens rather than in text, so that it fills its room exactly.
    """

    room: int | None = None


@dataclasses.dataclass(frozen=True)
class _Row:
    token_ids: list[int]
    max_new_tokens: int


class _TokenTimes:
    """A streamer that notes when each step's tokens reach the host. It is first given the prompts."""

    def __init__(self) -> None:
        self.at_s: list[float] = []

    def put(self, _: object) -> None:
        self.at_s.append(now_s())

    def end(self) -> None:
        pass


class TransformersEngine(Engine):
    is_repeatable = True

    def __init__(self, config: ModelConfig, loaded: LoadedModel) -> None:
        super().__init__(config)
        self._loaded, self._settings = loaded, generation_settings(import_transformers(), config)
        self.is_greedy = not self._settings.get("do_sample")
        settings = loaded.model.config
        self._is_causal = not settings.is_encoder_decoder
        limits = [config.context_length, context_length_in(settings.to_dict())]
        if not self._is_causal:
            limits.append(loaded.tokenizer.inner.model_max_length)
        self.context_length = min((limit for limit in limits if limit and limit < _NO_REAL_LIMIT), default=None)

        gpus = [device for device in loaded.devices if device.type == "cuda"]
        self.gpu_uuids = tuple(map(devices.uuid_of, gpus))
        if gpus and len(gpus) < len(loaded.devices):
            problem = "Part of the model did not fit on the GPUs, and its energy elsewhere is not counted."
            self.faults.append(Fault(f"{problem} Give it more GPUs, or a lower precision."))
        if config.device_map and len(gpus) < 2:
            self.notes.append(f"device_map is set, but the model runs on {loaded.devices[0]} alone.")
        self.details |= {"dtype": str(loaded.model.dtype).removeprefix("torch."), "batch_size": config.batch_size}
        self.versions["transformers"] = import_transformers().__version__

    def counter(self) -> CountTokens:
        return self._loaded.tokenizer.count

    def written(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        if prompt := next((one for one in prompts if one.has_media), None):
            raise EnergybenchError(
                f"{self.config.dataset}: {prompt.timing.place}: it has images or audio, and the transformers backend "
                "takes only text. Use a server, or measure the model with the energybench fixture."
            )
        return super().written(prompts)

    def check_fields(self, prompts: Sequence[Prompt]) -> None:
        has_template = bool(self._loaded.tokenizer.inner.chat_template)
        for prompt in prompts:
            if unused := sorted(set(prompt.fields) - (TEMPLATE_FIELDS if prompt.messages and has_template else set())):
                raise EnergybenchError(
                    f"The prompt that starts {prompt.text[:40]!r} has {', '.join(map(repr, unused))}, which the "
                    "transformers backend cannot honour here. Remove that from its line, or use a server."
                )

    def review(self, prompts: Sequence[Prompt], replies: Sequence[Reply], busy_share: float) -> list[Fault | str]:
        self.details |= self._loaded.code_that_ran()
        if self.config.compile and not self.details["compiled"]:
            raise EnergybenchError(
                "`compile` had no effect: transformers compiles only greedy or sampled decoding with a static cache, "
                "and not every model or quantisation. Remove it, or the settings in `generate` that prevent it."
            )
        return []

    def as_text(self, content: str | list[int]) -> str:
        return content if isinstance(content, str) else self._loaded.tokenizer.decode(content)

    def plain_replies(self, prompts: Sequence[Prompt]) -> list[Reply]:
        settings = self._settings | ({} if self.is_greedy else {"do_sample": True, "top_k": 1})
        if self.config.compile:  # other shapes would compile again, and replace the cache of the measured graphs
            settings |= {"cache_implementation": None, "compile_config": None}
        is_short = sum(len(prompt.text) for prompt in prompts) <= _SHORT_CHARACTERS
        return self._prepared(prompts, settings, len(prompts) if is_short else self.config.batch_size)()

    def room(self, max_new_tokens: int) -> int | None:
        """The most tokens that a prompt may have. An encoder has the whole context to itself."""
        return super().room(max_new_tokens) if self._is_causal else self.context_length

    def cut(self, prompt: Prompt, room: int, count: CountTokens) -> Prompt:
        if prompt.messages:
            return super().cut(prompt, room, count)
        return _CutPrompt(prompt.text, prompt.max_new_tokens, fields=prompt.fields, timing=prompt.timing, room=room)

    def prepare(self, prompts: Sequence[Prompt], *, warm_up: bool = False) -> Pass:
        return self._prepared(prompts, self._settings, self.config.batch_size)

    def _prepared(self, prompts: Sequence[Prompt], settings: dict[str, Any], batch_size: int) -> Pass:
        import torch

        tokenizer = self._loaded.tokenizer
        if not tokenizer.inner.chat_template and any(prompt.messages for prompt in prompts):
            self.warnings.append("The tokenizer has no chat template, so each prompt's messages were joined as text.")
        rows = [
            _Row(tokenizer.encode(prompt, getattr(prompt, "room", None)), prompt.max_new_tokens) for prompt in prompts
        ]
        self._check(rows)
        batches = [(batch, settings | self._arguments(batch)) for batch in self._batches(rows, batch_size)]

        def run() -> list[Reply]:
            if settings.get("do_sample"):
                torch.manual_seed(self.config.random_seed)
            return [reply for batch, arguments in batches for reply in self._generate(batch, arguments)]

        return run

    def _check(self, rows: Sequence[_Row]) -> None:
        """Raise for a token or a length that the model has no embedding for.

        Either would index past an embedding table, which on a GPU leaves CUDA unusable.
        """
        if (largest := max(max(row.token_ids, default=0) for row in rows)) not in self._loaded.vocabulary:
            raise EnergybenchError(
                f"The tokenizer gave token {largest}, and the model knows only {len(self._loaded.vocabulary)}. "
                "Use the model's own tokenizer."
            )
        positions = getattr(self._loaded.model.config, "max_position_embeddings", None)
        if positions and (longest := max(row.max_new_tokens for row in rows)) > positions:
            raise EnergybenchError(f"The model cannot write {longest} tokens, only {positions}. Lower max_new_tokens.")

    def _batches(self, rows: Sequence[_Row], batch_size: int) -> Iterator[list[_Row]]:
        """Split the prompts into batches, in order.

        Every row is stepped until the last is done, so a batch ends early where the longest prompt and the longest
        reply would together overrun the context.
        """
        batch: list[_Row] = []
        width = steps = 0
        for row in rows:
            width, steps = max(width, len(row.token_ids)), max(steps, row.max_new_tokens)
            if batch and (len(batch) == batch_size or width > (self.room(steps) or width)):
                yield batch
                batch, width, steps = [], len(row.token_ids), row.max_new_tokens
            batch.append(row)
        yield batch

    def _arguments(self, batch: list[_Row]) -> dict[str, Any]:
        import torch

        device, width = self._loaded.model.device, max(len(row.token_ids) for row in batch)

        def padded(values: list[int], filler: int) -> list[int]:
            padding = [filler] * (width - len(values))
            return padding + values if self._is_causal else values + padding

        limits = [row.max_new_tokens for row in batch]
        arguments: dict[str, Any] = {
            "input_ids": torch.tensor([padded(row.token_ids, self._loaded.pad_id) for row in batch], device=device),
            "attention_mask": torch.tensor([padded([1] * len(row.token_ids), 0) for row in batch], device=device),
            "max_new_tokens": max(limits),
        }
        if self.config.ignore_eos:
            arguments["min_new_tokens"] = max(limits)
        elif len(set(limits)) > 1:  # or a row past its own limit would keep the batch going
            ends = torch.tensor(limits, device=device) + self._reply_start(width)
            stop_rows = [lambda token_ids, *_, **__: ends <= token_ids.shape[1]]
            arguments["stopping_criteria"] = import_transformers().StoppingCriteriaList(stop_rows)
        return arguments

    def _reply_start(self, width: int) -> int:
        """Where the reply starts in the output.

        Output begins with the padded prompt, or with a decoder's start token.
        """
        return width if self._is_causal else 1

    def _generate(self, batch: list[_Row], arguments: dict[str, Any]) -> Iterator[Reply]:
        times = _TokenTimes()
        # Beams have no token until they end, and an assistant's guesses come several at a time.
        is_stepwise = arguments.get("num_beams", 1) == 1 and not arguments.get("prompt_lookup_num_tokens")
        sent_s = now_s()
        try:
            output = self._loaded.model.generate(**arguments, streamer=times if is_stepwise else None)
        except (ValueError, TypeError, ImportError) as error:
            if not self._settings:
                raise
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
            raise EnergybenchError(
                f"transformers cannot generate so: {cause}\nCheck `generate` and `compile`."
            ) from None
        generated = output[:, self._reply_start(arguments["input_ids"].shape[1]) :].tolist()  # waits for the device
        done_s = now_s()
        for row, token_ids in zip(batch, generated, strict=True):
            ends = (at + 1 for at, token in enumerate(token_ids) if token in self._loaded.end_ids)
            reply = token_ids[: min(row.max_new_tokens, next(ends, len(token_ids)))]
            yield Reply(len(reply), len(row.token_ids), reply, sent_s, done_s, times.at_s[1 : 1 + len(reply)])
