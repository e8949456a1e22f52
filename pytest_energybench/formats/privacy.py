"""What of a user's settings and texts may be stored or shown.

Only what is known to be harmless stays as text: numbers, switches, the field's own words, and a model's name. All the
rest becomes a digest, which still shows that it changed.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

HIDDEN = "***"
_NUMBER = r"[-+]?(\d{1,9}(\.\d*)?|\.\d+)(e[-+]?\d+)?([kmgt]i?b?|%|m?s)?"
_NUMBER_FORMAT = r"(b?f(p|loat)?|u?int|nf|nvfp|mxfp|tf)\d\d?(_?e\dm\d(fn)?)?|i?q\d(_[01kmslx]{1,3}){0,2}|w\da\d\d?"
_SWITCH = r"--[a-z][a-z0-9]*([-_.][a-z0-9]+)*|-[a-zA-Z]{1,3}|--"
_OURS = rf"\{{[A-Za-z_][\w.-]*\}}|#[0-9a-f]{{6}}|{re.escape(HIDDEN)}"  # a placeholder, or what was hidden before
_HARMLESS = re.compile(rf"(?i:{_NUMBER}(,{_NUMBER})*|{_NUMBER_FORMAT})|{_SWITCH}|{_OURS}|[\w./-]+\.(py|sh|gguf)")
_WORDS = frozenset(
    """
    true false null none on off yes no auto default all max ms us ns half cpu cuda localhost 127.0.0.1 0.0.0.0
    sh bash exec env python python3 uv docker podman run serve v1
    vllm sglang.launch_server llama-server trtllm-serve ollama transformers
    eager sdpa flash_attention_2 flash_attention_3 flex_attention flash_attn flashinfer triton triton_attn xformers fa3
    awq awq_marlin gptq gptq_marlin bitsandbytes gguf static dynamic
    """.split()  # noqa: SIM905
)
_NAME = re.compile(r"[\w.~/ +-]+(:[\w.-]+)?")  # a hub's name, a folder, or Ollama's name:tag
_NAMED_BY = ("model", "tokenizer", "dataset", "backend", "precision", "device_map")
"""The keys of a config whose values are names."""
_NAMES_A_SECRET = re.compile(
    r"secret|passw|credential|headers?\b|(^|[\W_])(token|keys?|apikey|key_env|pwd|auth|authorization|cookie|salt)(?![\w-])",
    re.IGNORECASE,
)
_SHORTEST_PIECE = 4
_QUOTED_WORDS = 3
_LONGEST = 2000


def digest(text: str) -> str:
    return "#" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:6]


def is_harmless(word: str) -> bool:
    return word.lower() in _WORDS or bool(_HARMLESS.fullmatch(word))


def names_a_secret(name: str) -> bool:
    """Whether even a number or a plain word is hidden under this name. It never makes anything visible."""
    return bool(_NAMES_A_SECRET.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def shown_name(name: str) -> str:
    """A model's name. A URL is none, as it may be signed."""
    return name if _NAME.fullmatch(name) or is_harmless(name) else digest(name)


def shown_words(text: str) -> str:
    """A command or a setting, with a digest for each word that is not known to be harmless."""
    return " ".join(
        f"{switch}{value if is_shown else digest(value)}" for switch, value, is_shown in _words_of(text) if value
    )


def hidden_pieces(text: str) -> Iterator[str]:
    """The words that `shown_words` hides, and the parts of them that a server might print alone."""
    for _, value, is_shown in _words_of(text):
        pieces = {value, *re.split(r"""[=:@?&/,"'{}\[\]]+""", value)} if not is_shown else set()
        yield from (one for one in pieces if one == value or (len(one) >= _SHORTEST_PIECE and not is_harmless(one)))


def _words_of(text: str) -> Iterator[tuple[str, str, bool]]:
    """Each word as any `--switch=`, its value, and whether that may be shown."""
    for before, word in itertools.pairwise(["", *text.split()]):
        name, equals, value = word.partition("=")
        if value and re.fullmatch(_SWITCH, name):
            before, switch = name, name + equals
        else:
            switch, value = "", word
        is_a_value = before.startswith("-") and "=" not in before and not re.fullmatch(f"{_OURS}|{_SWITCH}", value)
        yield switch, value, is_harmless(value) and not (is_a_value and names_a_secret(before))


def flattened(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """A config's value as texts by dotted key, each as it may be stored."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from flattened(f"{key}.{name}" if key else str(name), inner)
    elif isinstance(value, list) and not all(isinstance(one, str) for one in value):
        yield from flattened(key, dict(enumerate(value)))
    elif isinstance(value, bool | None):
        yield key, json.dumps(value)
    else:
        yield key, shown_setting(key, " ".join(value) if isinstance(value, list) else str(value))


def shown_setting(key: str, text: str) -> str:
    """A setting's text as it may be stored. Given its own result, it returns that."""
    if key in _NAMED_BY:
        return shown_name(text)
    if names_a_secret(key) and text not in ("true", "false", "null") and not re.fullmatch(_OURS, text):
        return digest(text)
    shown = shown_words(text)
    is_prose = key != "server.command" and not any(word.startswith("-") for word in shown.split())
    return digest(text) if len(shown) > _LONGEST or (is_prose and shown.count("#") > 1) else shown


def shown_url(url: str) -> str:
    """A URL without its user, password, query and fragment.

    A password may hold any character, and a path or a query an @. So only a plain host shows that there is none.
    """
    has_plain_host = re.match(r"[\w+.-]+://[\w.-]+(:\d+)?/", url)
    rest = url if has_plain_host else re.sub(r"^([\w+.-]+://)?.*@", r"\1", url, flags=re.DOTALL)
    return re.sub(r"[?#].*", "", rest, flags=re.DOTALL)


def may_be_secret(value: str) -> bool:
    """Whether an inherited variable's value must be kept out of a log. Paths that exist make a log readable."""
    return len(value) >= 2 * _SHORTEST_PIECE and not is_harmless(value) and not os.path.exists(value)


def without_secrets(text: str, named: Mapping[str, Any]) -> str:
    """An error's text without its URLs' passwords and queries, or any of these values whose name is a secret's."""
    for name, value in named.items():
        if isinstance(value, dict):
            text = without_secrets(text, {f"{name}.{key}": inner for key, inner in value.items()})
        elif names_a_secret(name) and len(secret := str(value)) >= _SHORTEST_PIECE:
            text = text.replace(secret, HIDDEN)
    # HTTP clients quote a path with its query, and no host.
    text = re.sub(r"""[\w+.-]{1,20}://[^\s'"]+""", lambda url: shown_url(url[0]), text)
    return re.sub(r"""\?[\w.-]+=[^\s'"]+""", "", text)


def without_quotes_of(text: str, private: Iterable[str]) -> str:
    """The text without any three words in a row that a private text has too, however they are quoted or escaped."""
    word = re.compile(r"\\[nrt]|\\u[0-9a-f]{4}|([^\W_]+)")
    found = [one for one in word.finditer(text) if one[1]]
    words, hidden = [one[1] for one in found], set[int]()
    places: dict[tuple[str, ...], list[int]] = {}
    for length, start in itertools.product(range(1, _QUOTED_WORDS + 1), range(len(words))):
        places.setdefault(tuple(words[start : start + length]), []).append(start)
    for one in private:
        theirs = list(filter(None, word.findall(one)))
        length = min(len(theirs), _QUOTED_WORDS)
        for run in zip(*(theirs[offset:] for offset in range(length)), strict=False):
            hidden.update(start + offset for start in places.pop(run, ()) for offset in range(length))
    for place in sorted(hidden, reverse=True):
        end = found[place + 1].start() if place + 1 in hidden else found[place].end()
        text = text[: found[place].start()] + ("" if place + 1 in hidden else HIDDEN) + text[end:]
    return text
