"""Only what is known to be harmless is kept as text."""

import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.formats import privacy

SECRETS = st.text(string.ascii_letters + string.digits + "_-+/=.@:", max_size=12).map(lambda text: f"Zq7{text}x9Kw")
PLACES = [
    *("serve --anything {}", "serve --anything={}", "serve {}", "serve -H 'X-Key: {}'", "serve -k{}", "serve -{}"),
    *("env NAME={} serve", 'serve --config {{"k":"{}"}}', "serve https://user:{}@example.invalid/v1?sig={}"),
]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(SECRETS, st.sampled_from(PLACES), st.sampled_from(["server.command", "server.env.MODE", "options.anything"]))
def test_a_secret_is_not_kept_under_any_name_and_its_change_shows(secret, place, key):
    shown, other = (privacy.shown_setting(key, place.format(one, one)) for one in (secret, f"{secret}2"))
    assert "Zq7" not in shown
    assert "x9Kw" not in shown
    assert shown != other
    assert privacy.shown_setting(key, shown) == shown


def test_numbers_switches_and_the_fields_words_stay():
    command = "vllm serve {model} --port {port} --dtype bfloat16 --gpu-memory-utilization=0.9 -tp 2 --enforce-eager"
    assert privacy.shown_setting("server.command", command) == command
    assert privacy.shown_setting("model", "meta-llama/Llama-3.1-8B") == "meta-llama/Llama-3.1-8B"


@pytest.mark.parametrize("command", ["serve --api-key 123456", "serve --hf-token=auto", "serve --password 0.5"])
def test_even_a_number_is_hidden_where_it_is_called_a_secret(command):
    assert privacy.shown_setting("server.command", command)[-7] == "#"


@settings(max_examples=200, derandomize=True, deadline=None)
@given(SECRETS, st.sampled_from(["https://user:{}@host/x.npy", "https://host/x.npy?sig={}", "https://host/x.npy#{}"]))
def test_a_url_is_shown_without_its_secrets(secret, url):
    assert privacy.shown_url(url.format(secret)) == "https://host/x.npy"


@pytest.mark.parametrize("quoted", [repr, str, lambda text: repr({"prompt": text[8:]})])
def test_a_prompt_is_taken_out_of_a_servers_error(quoted):
    prompt = "Patient 4711,\nborn in Lyon, reports chest pain"
    shown = privacy.without_quotes_of(f"400: bad request {quoted(prompt)}, too long", [prompt])
    assert not {"4711", "Lyon", "chest"} & set(shown.replace(",", " ").split())
    assert shown.startswith("400: bad request")
    assert shown.endswith("too long")
