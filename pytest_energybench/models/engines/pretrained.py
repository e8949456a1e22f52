"""Tokenizers, models and the settings of `generate`, from a hub or a folder, through transformers."""

from __future__ import annotations

import contextlib
import gc
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from pytest_energybench.errors import EnergybenchError, MissingExtraError, suggestion
from pytest_energybench.formats.dtypes import canonical
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Prompt
from pytest_energybench.system import device as devices

_LOCATING_OPTIONS = ("revision", "subfolder", "cache_dir", "local_files_only", "token", "trust_remote_code")
TEMPLATE_FIELDS = {"tools", "chat_template_kwargs"}
"""The fields of a request that a chat template takes."""
_MOST_ERROR_CHARACTERS = 600
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")

_TO_THE_FIXTURE = (
    "Measure a model of another kind with the energybench fixture: "
    'energybench.pedantic(model, kwargs=batch, units={"token": ...}).'
)

Loaded = TypeVar("Loaded")

_ALSO_THE_MODELS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id"),
    *("output_attentions", "output_hidden_states"),
}
_SET_OTHERWISE = {
    **dict.fromkeys(("max_new_tokens", "max_length"), "Set the config's max_new_tokens instead."),
    **dict.fromkeys(("min_new_tokens", "min_length", "max_time"), "The config's ignore_eos decides when replies end."),
    **dict.fromkeys(("eos_token_id", "pad_token_id"), "Move it to `options`."),
    **dict.fromkeys(("num_return_sequences", "return_dict_in_generate"), "One plain reply is measured. Remove it."),
    **dict.fromkeys(("compile_config", "disable_compile"), "Set the config's `compile` instead."),
}


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        if error.name == "transformers":
            raise MissingExtraError("Loading a model or a tokenizer", "transformers", "models") from None
        raise EnergybenchError(f"transformers is installed, but cannot be imported: {_explained(error)}") from None
    return transformers


def context_length_in(settings: Mapping[str, Any]) -> int | None:
    """A model's context length, from the contents of its config.json."""
    settings = settings.get("text_config") or settings
    return next(
        (settings[key] for key in _CONTEXT_KEYS if isinstance(settings.get(key), int) and settings[key] > 0), None
    )


def _load(what: str, name: str, load: Callable[..., Loaded], options: Mapping[str, Any]) -> Loaded:
    """Load from the hub's cache if it is there, and else from the hub.

    With no network, asking the hub first retries each file for a minute.
    """
    if not Path(name).is_dir() and not {"local_files_only", "force_download"} & set(options):
        try:
            return load(**options, local_files_only=True)
        except EnergybenchError:
            raise
        except ImportError as error:  # with no network, the second try would blame that
            raise EnergybenchError(f"The {what} {name!r} cannot be loaded: {_explained(error)}") from None
        except Exception:  # a fault other than a missing file comes up again below
            pass
    try:
        return load(**options)
    except EnergybenchError:
        raise
    except Exception as error:  # the hub client, safetensors and tokenizers each have their own kinds
        raise EnergybenchError(f"The {what} {name!r} cannot be loaded: {_explained(error)}") from None


def _explained(error: BaseException) -> str:
    """The error's cause and the way out. transformers often wraps the real one, as for a package that is missing."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    if lacking := [one for one in chain if isinstance(one, ImportError)]:
        error = lacking[-1]
        package = isinstance(error, ModuleNotFoundError) and error.name
        way_out = (
            f"Install the package that has {package.partition('.')[0]}." if package else "Install what that names."
        )
    elif isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__:
        way_out = "Try a lower precision, a smaller model or `device_map: auto`."
    elif "`model_type` key" in str(error):  # as for a diffusion pipeline
        way_out = f"If it is no language model, it takes no config. {_TO_THE_FIXTURE}"
    elif isinstance(error, TypeError | AttributeError | KeyError | NotImplementedError):
        way_out = "Check `options`, which are passed to from_pretrained, and that this transformers knows the model."
    else:
        way_out = (
            "Check `options`, and give a hub name, or a folder (from the working directory or the config's) that "
            "save_pretrained wrote. Offline, it must be in the hub's cache already."
        )
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_MOST_ERROR_CHARACTERS]}\n{way_out}"


def _locating(config: ModelConfig) -> dict[str, Any]:
    return {"trust_remote_code": False} | {
        key: config.options[key] for key in _LOCATING_OPTIONS if key in config.options
    }


class Tokenizer:
    def __init__(self, name: str, **options: Any) -> None:
        transformers = import_transformers()

        def load(**options: Any) -> Any:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
            if not tokenizer("a", add_special_tokens=False)["input_ids"]:
                raise ValueError("it has no vocabulary files.")
            return tokenizer

        self.inner = _load("tokenizer", name, load, options)
        self.inner.truncation_side = "right"

    def encode(self, prompt: Prompt, room: int | None = None) -> list[int]:
        """Encode a prompt as the model receives it.

        With `room`, plain text is cut to that many tokens, and keeps its special ones.
        """
        if not (prompt.messages and self.inner.chat_template):
            return list(self.inner(prompt.text, truncation=bool(room), max_length=room, verbose=False)["input_ids"])
        try:
            more = {"tools": prompt.fields.get("tools"), **prompt.fields.get("chat_template_kwargs", {})}
            text = self.inner.apply_chat_template(
                list(prompt.messages), add_generation_prompt=True, tokenize=False, **more
            )
        except Exception as error:  # a template raises what it likes
            raise EnergybenchError(
                f"The chat template refuses the messages that start {prompt.text[:40]!r}: {error}. Correct that line."
            ) from None
        return self.encode_bare(text)

    def encode_bare(self, text: str) -> list[int]:
        return list(self.inner(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, token_ids: list[int]) -> str:
        return str(self.inner.decode(token_ids, skip_special_tokens=True))

    def count(self, prompt: Prompt) -> int:
        return len(self.encode(prompt))


class LoadedModel:
    def __init__(self, config: ModelConfig, device_name: str | None) -> None:
        transformers = import_transformers()
        name, device = str(config.model), devices.resolve(device_name)
        dtype = "auto" if config.precision == "auto" else canonical(config.precision)
        # On CUDA, transformers would swap layers for kernels from the hub: other code, and a download.
        options = (
            _locating(config) | {"dtype": dtype, "use_kernels": "kernel_config" in config.options} | config.options
        )
        if device.type == "cuda":
            options["device_map"] = config.device_map or str(device)

        def load(**options: Any) -> Any:
            locating = {key: options[key] for key in _LOCATING_OPTIONS if key in options}
            settings = transformers.AutoConfig.from_pretrained(name, **locating)
            return _generating_class(transformers, name, settings).from_pretrained(name, **options).eval()

        refuse_generation_options(transformers, config.options)
        self.model = _load("model", name, load, options)
        self.tokenizer = Tokenizer(config.tokenizer) if config.tokenizer else Tokenizer(name, **_locating(config))
        self.devices = sorted({parameter.device for parameter in self.model.parameters()}, key=str)

        saved = self.model.generation_config
        ends = self.tokenizer.inner.eos_token_id if saved.eos_token_id is None else saved.eos_token_id
        self.end_ids: list[int] = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
        self.vocabulary = range(self.model.get_input_embeddings().weight.shape[0])
        pads = (saved.pad_token_id, self.tokenizer.inner.pad_token_id, *self.end_ids, 0)
        self.pad_id: int = next(pad for pad in pads if pad is not None and pad in self.vocabulary)
        # A checkpoint may ask for sampling, beams or penalties. Keep only its token ids, so that decoding is greedy.
        self.model.generation_config = transformers.GenerationConfig(
            bos_token_id=saved.bos_token_id,
            decoder_start_token_id=saved.decoder_start_token_id,
            forced_bos_token_id=saved.forced_bos_token_id,
            eos_token_id=self.end_ids or None,
            pad_token_id=self.pad_id,
        )

    def code_that_ran(self) -> dict[str, Any]:
        """The attention back end, and whether hub kernels or compiled code ran.

        Asked after a pass, since transformers compiles within `generate`.
        """
        attention = str(self.model.config._attn_implementation)
        return {
            "attention": attention,
            "hub_kernels": bool(getattr(self.model, "use_kernels", False)) or "/" in attention,  # a repository's name
            "compiled": hasattr(self.model, "_compiled_call"),
        }


def _generating_class(transformers: ModuleType, name: str, settings: Any) -> Any:
    """Raises for a model of another kind. To an encoder or a classifier, transformers would add a random head."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as ENCODERS

    saved_as = list(settings.architectures or ())
    is_encoder = (
        settings.model_type in ENCODERS
        and not settings.is_encoder_decoder
        and not getattr(settings, "is_decoder", False)
    )
    has_other_head = any(
        re.search(r"Classification|QuestionAnswering|MultipleChoice|Encoder(Model)?$", one) for one in saved_as
    )
    is_bare = bool(saved_as) and all(one.endswith("Model") and "LM" not in one for one in saved_as)
    lacks_head = (
        is_bare and not getattr(settings, "tie_word_embeddings", True) and not getattr(settings, "auto_map", None)
    )
    kind = transformers.AutoModelForSeq2SeqLM if settings.is_encoder_decoder else transformers.AutoModelForCausalLM
    takes_other_input = type(settings) not in kind._model_mapping and not getattr(settings, "auto_map", None)
    if (
        takes_other_input
        or has_other_head
        or lacks_head
        or (is_encoder and not any(re.search("CausalLM|LMHead", one) for one in saved_as))
    ):
        raise EnergybenchError(
            f"{name} is a {', '.join(saved_as) or settings.model_type}, which does not generate text from text. "
            f"{_TO_THE_FIXTURE} A model that answers images or audio in a chat can run on a `server`."
        )
    return kind


def load_key(config: ModelConfig) -> str | None:
    """A key for the loaded model.

    Equal for the items that can share one loaded model. None for an item that loads none.
    """
    if config.chosen_backend != "transformers":
        return None
    code = config.compile, config.generate.get("cache_implementation")  # a model keeps what was compiled for it
    return repr((config.model, config.tokenizer, config.precision, config.device_map, config.options, code))


class ModelCache:
    """Holds one model at a time: two may not fit, and an idle one would be in the way of other tests."""

    def __init__(self) -> None:
        self._key: str | None = None
        self._loaded: LoadedModel | None = None

    def get(self, config: ModelConfig, device_name: str | None) -> LoadedModel:
        self.keep_only(load_key(config))
        if self._loaded is None:
            self._loaded, self._key = LoadedModel(config, device_name), load_key(config)
        return self._loaded

    def keep_only(self, key: object) -> None:
        if self._loaded is not None and key != self._key:
            del self._loaded.model  # a failed test's traceback may still hold its engine
            self._loaded = None
            gc.collect()
            with contextlib.suppress(RuntimeError):  # a CUDA fault is reported by its own test
                devices.free_memory()


def _known(transformers: ModuleType) -> list[str]:
    return [name for name in vars(transformers.GenerationConfig()) if not name.startswith(("_", "transformers"))]


def refuse_generation_options(transformers: ModuleType, options: Mapping[str, Any]) -> None:
    for name in sorted(set(options) & set(_known(transformers)) - _ALSO_THE_MODELS):
        way_out = _SET_OTHERWISE.get(name) or f"Write `generate: {{{name}: ...}}` instead."
        raise EnergybenchError(f"options.{name} would have no effect: it is a setting of generate. {way_out}")


def generation_settings(transformers: ModuleType, config: ModelConfig) -> dict[str, Any]:
    """The config's arguments of `generate`."""
    settings, known = dict(config.generate), _known(transformers)
    for name in settings:
        if name in _SET_OTHERWISE:
            raise EnergybenchError(f"generate.{name} cannot be set. {_SET_OTHERWISE[name]}")
        if name not in known:
            raise EnergybenchError(f"generate.{name} is no setting of transformers'. {suggestion(name, known)}")
    if config.compile:
        compiling = transformers.CompileConfig()
        compiling._compile_all_devices = True  # otherwise it compiles only for accelerators
        settings = {"cache_implementation": "static", "compile_config": compiling} | settings
    elif "cache_implementation" in settings:
        settings["disable_compile"] = True  # on CUDA, transformers would compile a static cache unasked
    try:
        transformers.GenerationConfig(**settings).validate(strict=True)
    except (ValueError, TypeError) as error:
        cause = " ".join(str(error).partition("If you're using a pretrained")[0].split())
        raise EnergybenchError(f"`generate` has a setting that is wrong or would have no effect: {cause}") from None
    return settings
