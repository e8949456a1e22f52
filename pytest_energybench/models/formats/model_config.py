"""A model config: which model answers which prompts, and how."""

from __future__ import annotations

import shlex
from typing import Annotated, Any, Final, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, StringConstraints, Tag

from pytest_energybench.errors import EnergybenchError, suggestion
from pytest_energybench.formats.dtypes import canonical
from pytest_energybench.formats.validation import (
    NUMERIC,
    ClosedModel,
    Folded,
    Integer,
    UnknownKeyError,
    folded_keys,
    without_escapes,
)
from pytest_energybench.results.metrics import PERCENTILES, counted_for
from pytest_energybench.results.units import parse_amount, parse_share

DEFAULT_PROMPTS = 100
MAX_TOKENS = 10_000_000
MAX_SYNTHETIC_TOKENS = 100_000_000
MAX_CONCURRENCY = 10_000
MAX: Final = "max"
"""In place of a load: search for the highest that keeps to the SLO."""
BUILT_IN_DATASETS = ("aienergyscore", "synthetic")
BUILT_IN_BACKENDS = ("transformers", "openai")
_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def _precision(value: Any) -> str:
    if str(value).strip().lower() == "auto":
        return "auto"
    try:
        return _PRECISIONS[canonical(value)]
    except (KeyError, ValueError):
        raise ValueError(f"unknown precision {value!r:.60}. Choose from: auto, fp32, fp16, bf16.") from None


def _folded_if_in(names: tuple[str, ...]) -> AfterValidator:
    return AfterValidator(lambda text: text.lower() if text.lower() in names else text)


def _dataset_kind(value: Any) -> str:
    return "mapping" if isinstance(value, dict | SyntheticDataset) else "text"


def _word_or_number(word: str, number: str) -> BeforeValidator:
    def checked(value: Any) -> Any:
        if isinstance(value, str) and (text := value.strip().lower())[:1].isalpha() and text not in ("inf", "infinity"):
            if text != word:
                raise ValueError(f"should be {number} or {word!r}, but is {value!r:.60}. {suggestion(value, [word])}")
            return word
        return value

    return BeforeValidator(checked)


def _share(value: Any) -> Any:
    try:
        return parse_share(value) if isinstance(value, str) and "%" in value else value
    except EnergybenchError as error:
        raise ValueError(str(error)) from None


def _limits_in_seconds(limits: dict[str, str | float]) -> dict[str, float]:
    seconds = {}
    for written, limit in folded_keys(limits).items():
        if (name := written.replace("e2el", "latency")) not in PERCENTILES:  # vLLM's name
            raise UnknownKeyError(written, list(PERCENTILES))
        if not str(limit).strip()[-1:].isalpha():  # other tools take milliseconds, and our budgets seconds
            raise ValueError(f"{written} is {limit!r}, which has no unit. Write it as in 200 ms or 1.5 s.")
        try:
            seconds[name] = parse_amount(limit, "s", counted_for(name))
        except EnergybenchError as error:
            raise ValueError(f"{written}: {error}") from None
    return seconds


def _checked_slo(limits: dict[str, str | float]) -> dict[str, str | float]:
    _limits_in_seconds(limits)
    return limits


def _as_written(value: Any) -> Any:
    """An argument that YAML read as something else: a number, or `{port}` with no quotes, which is a mapping."""
    if isinstance(value, dict) and list(value.values()) == [None]:
        return f"{{{next(iter(value))}}}"
    return str(value).lower() if isinstance(value, int | float) else value


Argument = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$"), BeforeValidator(_as_written)]
Share = Annotated[float, Field(ge=0, le=1), NUMERIC, BeforeValidator(_share)]
Finite = Annotated[float, Field(gt=0, allow_inf_nan=False), NUMERIC]
Rate = Annotated[float, Field(ge=1e-6), NUMERIC]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
PathText = Annotated[Text, AfterValidator(without_escapes)]
# Bounds reach the JSON Schema only if they come before Integer's validator.
_WHOLE = get_args(Integer)[1]
Positive = Annotated[int, Field(ge=1), _WHOLE]
TokenCount = Annotated[int, Field(ge=1, le=MAX_TOKENS), _WHOLE]
_IS_WORD = Discriminator(lambda value: "word" if value in ("all", MAX) else "number")
PromptCount = Annotated[
    Annotated[Literal["all"], Tag("word")] | Annotated[Positive, Tag("number")],
    _IS_WORD,
    _word_or_number("all", "a whole number"),
]
Concurrency = Annotated[
    Annotated[Literal["max"], Tag("word")] | Annotated[int, Field(ge=1, le=MAX_CONCURRENCY), _WHOLE, Tag("number")],
    _IS_WORD,
    _word_or_number(MAX, "a whole number"),
]
RequestRate = Annotated[
    Annotated[Literal["max"], Tag("word")] | Annotated[Rate, Tag("number")], _IS_WORD, _word_or_number(MAX, "a number")
]


class Synthetic(ClosedModel):
    """Prompts and replies of set lengths."""

    n: PromptCount | None = None
    """How many prompts. Default: the config's `n`."""
    input_len: TokenCount = 512
    """Tokens in each prompt, special tokens included."""
    output_len: TokenCount | None = None
    """Tokens in each reply. Default: the config's `max_new_tokens`."""
    seed: Integer | None = None
    """Default: the config's `random_seed`."""
    range_ratio: Share | None = None
    """Draw each length evenly from within this share of it, either way."""


class SyntheticDataset(ClosedModel):
    synthetic: Synthetic = Synthetic()


class Server(ClosedModel):
    """How to start the server."""

    command: Annotated[
        list[Argument] | str, BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)
    ] = Field(default=[], repr=False)
    """The program and its arguments, run with no shell. {port}, {model} and {options.NAME} are filled in."""
    env: dict[Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$")], Argument] = Field(default={}, repr=False)
    """Further environment variables, filled in likewise."""
    ready_timeout: Finite = 600
    """Seconds that it may take to start."""


class QualityCheck(ClosedModel):
    """How replies are compared with the baseline's, and within a sweep."""

    max_divergence: Share | None = None
    """The share of words at which they may choose otherwise. Default: 35%, or 55% for another `model`."""
    excerpts: Annotated[int, Field(ge=0, le=100), _WHOLE] | None = None
    """How many prompts and replies are stored as text. Default: 3 of the built-in prompts, and none of your own."""


class ModelConfig(ClosedModel):
    """The settings of one test item. An `@engine` receives one as `config`."""

    model: PathText | None = None
    """A hub name or a folder; for a server, the name that it serves. Without it, each `@engine` runs."""
    backend: Annotated[Text, _folded_if_in(BUILT_IN_BACKENDS)] | None = None
    """transformers, openai, or an `@engine`'s name. Default: openai with `base_url` or `server`, else transformers."""
    dataset: Annotated[
        Annotated[PathText, _folded_if_in(BUILT_IN_DATASETS), Tag("text")]
        | Annotated[SyntheticDataset, Tag("mapping")],
        Discriminator(_dataset_kind),
    ] = "aienergyscore"
    """aienergyscore, synthetic, the path of a JSONL or CSV file, or {synthetic: {...}}."""
    n: PromptCount = DEFAULT_PROMPTS
    """Use the first n prompts, or all."""
    max_new_tokens: TokenCount = 128
    """The length of each reply, unless its line or `output_len` gives another."""
    ignore_eos: bool = True
    """Hold each reply to its full length. false lets it stop naturally."""
    chat: bool = False
    """Send each plain prompt as a user's message, through the chat template."""
    random_seed: Integer = 42
    """Seeds synthetic prompts, arrivals and sampling."""
    tokenizer: PathText | None = None
    """A hub name or a folder. Default: the model's own."""
    context_length: TokenCount | None = None
    """The most tokens in a prompt and its reply together. Default: the model's own."""
    split_phases: bool = True
    """Measure prefill apart from decode, which takes a further pass of one token for each prompt."""

    precision: Annotated[Literal["auto", "fp32", "fp16", "bf16"], BeforeValidator(_precision)] = "auto"
    """auto keeps the checkpoint's."""
    batch_size: Positive = 1
    """Prompts in each call of generate."""
    device_map: Annotated[Literal["auto", "balanced", "balanced_low_0", "sequential"], Folded] | None = None
    """Spread the model over the visible GPUs."""
    options: dict[str, Any] = Field(default={}, repr=False)
    """Further arguments of `from_pretrained`, or settings of your own for an `@engine` or a server's command."""
    compile: bool = False
    """Decode through torch.compile, with a static cache."""
    generate: dict[str, Any] = Field(default={}, repr=False)
    """Settings of transformers' `generate`, such as {num_beams: 4}."""

    base_url: Text | None = Field(default=None, repr=False)
    """The server's address; ${NAME} is read from the environment. Default: a `base_url` fixture, or OPENAI_BASE_URL."""
    concurrency: Concurrency = 1
    """Requests kept in flight, or max for the most within `slo`. In an open loop a limit, and by default none."""
    request_rate: RequestRate | None = None
    """Requests a second, sent when they are due however slow the server is, or max for the most within `slo`."""
    burstiness: Rate = 1.0
    """The shape of the gamma distribution of the gaps between requests: 1 is Poisson, less is burstier."""
    replay: bool | None = None
    """Send each prompt at its line's `timestamp`. Default: true for a trace of lengths, if no other load is set."""
    replay_speed: Finite = 1.0
    """How many times faster than it was recorded."""
    timestamp_unit: Annotated[Literal["s", "ms", "us", "ns"], Folded] | None = None
    """That of a trace's timestamps, where they do not show it themselves."""
    server: Server | None = None
    """Start the server, in place of `base_url`."""
    prefix_cache: bool = False
    """Let the requests of one pass share the server's prompt cache."""
    api_key_env: Text = "OPENAI_API_KEY"
    """The name of the environment variable that holds the server's key."""
    extra_body: dict[str, Any] = Field(default={}, repr=False)
    """Further fields of each request. They override ours, and null removes one."""
    timeout: Finite = 600
    """Seconds that one request may take."""

    slo: Annotated[dict[str, str | float], AfterValidator(_checked_slo)] = Field(default={})
    """Limits on latency, such as {ttft_p99: 200 ms}. They fail a point that breaks them, and define goodput."""
    quality: Annotated[
        Annotated[bool, Tag("switch")] | Annotated[QualityCheck, Tag("mapping")],
        Discriminator(lambda value: "mapping" if isinstance(value, dict | QualityCheck) else "switch"),
    ] = True
    """The check of the replies: false for none, or its settings."""
    fail: dict[str, str | float] = Field(default={})
    """Thresholds against the baseline, such as {energy_per_token: 5%}."""
    budget: dict[str, str | float] = Field(default={})
    """Limits that need no baseline, such as {energy_per_token: 0.2 J}."""

    def __getitem__(self, key: str) -> Any:
        return dict(self)[key]

    @property
    def chosen_backend(self) -> str | None:
        """The backend that runs this config. None stands for each of the user's engines."""
        return self.backend or ("openai" if self.base_url or self.server else "transformers" if self.model else None)

    @property
    def slo_s(self) -> dict[str, float]:
        return _limits_in_seconds(self.slo)

    @property
    def quality_check(self) -> QualityCheck | None:
        return QualityCheck() if self.quality is True else self.quality or None

    @property
    def is_open_loop(self) -> bool:
        return bool(self.request_rate or self.replay)

    @property
    def most_in_flight(self) -> int | None:
        """None for no limit, or for one that is still to be searched for."""
        is_unlimited = self.is_open_loop and "concurrency" not in self.model_fields_set
        return None if is_unlimited or self.concurrency == MAX else self.concurrency

    @property
    def rate(self) -> float | None:
        """The `request_rate`, once it is a number."""
        return None if self.request_rate == MAX else self.request_rate

    @property
    def searched_key(self) -> Literal["concurrency", "request_rate"] | None:
        """The load whose highest value within the SLO is to be searched for."""
        return "request_rate" if self.request_rate == MAX else "concurrency" if self.concurrency == MAX else None

    @property
    def has_overlapping_requests(self) -> bool:
        return self.is_open_loop or self.concurrency != 1

    @property
    def synthetic(self) -> Synthetic | None:
        """The synthetic dataset's own settings, if that is the dataset."""
        if isinstance(self.dataset, SyntheticDataset):
            return self.dataset.synthetic
        return Synthetic() if self.dataset == "synthetic" else None

    def with_inherited(self) -> ModelConfig:
        """`n`, `max_new_tokens` and `random_seed` as they apply, once a synthetic dataset has had its say."""
        if (own := self.synthetic) is None:
            return self
        count = next((n for n in (own.n, self.n) if isinstance(n, int)), DEFAULT_PROMPTS)
        seed = self.random_seed if own.seed is None else own.seed
        length = own.output_len or self.max_new_tokens
        return self.model_copy(update={"n": count, "max_new_tokens": length, "random_seed": seed, "ignore_eos": True})


class ModelConfigFile(ModelConfig):
    """A config file: one test item for each combination of the swept values."""

    schema_url: str | None = Field(default=None, alias="$schema")
    """For editors."""
    name: Annotated[Text, BeforeValidator(lambda value: str(value) if type(value) is int else value)] | None = None
    """Names the tests and results. Default: the file's name."""
    description: str | None = None
    """For readers."""
    sweep: dict[str, Any] = Field(default={})
    """A list of values for each key, such as {batch_size: [1, 8]}. Dots reach inside: dataset.synthetic.input_len."""
