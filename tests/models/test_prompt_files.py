import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.errors import InputError
from pytest_energybench.models.formats.prompt import Prompt
from pytest_energybench.models.formats.prompt_files import NO_LENGTH, read_prompts

USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief"}
REPLY = {"role": "assistant", "content": "Hello"}
DEFAULT = NO_LENGTH


def read(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return list(read_prompts(path))


@pytest.mark.parametrize(
    ("row", "expected"),
    {
        "ours": ({"prompt": "Hi", "max_new_tokens": 5, "id": 1}, Prompt("Hi", 5)),
        "no length": ({"prompt": "Hi", "max_new_tokens": None}, Prompt("Hi", DEFAULT)),
        "typed by hand": ({" Prompt": "Hi", "maxNewTokens": "5"}, Prompt("Hi", 5)),
        "from pandas": ({"prompt": "Hi", "max_new_tokens": 5.0, "image": None}, Prompt("Hi", 5)),
        "NaN from pandas": ({"prompt": "Hi", "max_new_tokens": float("nan")}, Prompt("Hi", DEFAULT)),
        "vLLM bench": ({"prompt": "Hi", "output_tokens": 5}, Prompt("Hi", 5)),
        "guidellm": ({"question": "Hi", "output_tokens_count": 5, "prompt_tokens_count": 1}, Prompt("Hi", 5)),
        "guidellm prefix": ({"text": "Hi", "system_prompt": "Be brief"}, Prompt.of_messages([SYSTEM, USER], DEFAULT)),
        "genai-perf": ({"text_input": "Hi", "output_length": 5}, Prompt("Hi", 5)),
        "Alpaca": ({"instruction": "Add", "input": "1 2", "output": "3"}, Prompt("Add\n\n1 2", DEFAULT)),
        "OpenAI batch": (
            {"custom_id": "1", "method": "POST", "body": {"messages": [USER], "max_completion_tokens": 5}},
            Prompt.of_messages([USER], 5),
        ),
        "OpenAI batch of completions": ({"body": {"prompt": "Hi", "max_tokens": 5}}, Prompt("Hi", 5)),
        "a chat log": (
            {"prompt": "Hi", "messages": [USER, REPLY] * 2},
            Prompt.of_messages([USER, REPLY, USER], DEFAULT),
        ),
        "content parts": (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
            Prompt.of_messages([USER], DEFAULT),
        ),
        "ShareGPT": (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
            Prompt.of_messages([USER], DEFAULT),
        ),
    }.values(),
)
def test_the_shapes_that_people_have(tmp_path, row, expected):
    assert read(tmp_path / "prompts.jsonl", json.dumps(row)) == [expected]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    text = '{"prompt": "a\u2028b\x85é"}\r\n\r\n{"prompt": " c "}'
    assert read(tmp_path / "P.JSONL", text, encoding) == [Prompt("a\u2028b\x85é", DEFAULT), Prompt(" c ", DEFAULT)]


@pytest.mark.parametrize("name", ["prompts.json", "prompts.jsonl"])
def test_one_json_array(tmp_path, name):
    assert read(tmp_path / name, '[\n"a",\n{"prompt": "b"}\n]') == [Prompt("a", DEFAULT), Prompt("b", DEFAULT)]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ('{"prompt": "a",}', "trailing comma"),
        ("// more later", "no comments"),
        ('{"prompt": "a", "prompt": "b"}', "duplicate key"),
        ('{"prompt": "a", "Prompt": "b"}', "duplicate key"),
        ('"a"', "should be an object"),
        ('{"_note": "a header belongs on the first line"}', "'prompt' is missing"),
        ('{"prompt": " "}', "missing or empty"),
        ('{"prompt": "", "context": "not the prompt"}', "missing or empty"),
        ('{"prompt": 4}', "should be one text"),
        ('{"prompt": "\\ud83d"}', "half a character"),
        ('{"prompt": "a", "max_new_token": 4}', "Did you mean 'max_new_tokens'?"),
        *((f'{{"prompt": "a", "max_new_tokens": {bad}}}', "whole number") for bad in ("0", "4.5", "true", '"many"')),
        ('{"text": "a", "text_input": "b"}', "Remove one"),
        ('{"text": "a", "image": "cat.png"}', "among the parts of a message"),
        ('{"messages": [{"role": "user", "content": [{"type": "text"}]}]}', "each part of messages[0]"),
        ('{"messages": [{"role": "user.", "content": "a"}]}', "Did you mean 'user'?"),
        ('{"messages": [{"role": "user"}]}', "messages[0]"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "nothing to reply to"),
    ],
)
def test_a_bad_line_is_named_and_never_dropped(tmp_path, line, phrase):
    with pytest.raises(InputError, match=r"prompts\.jsonl: line 3") as caught:
        read(tmp_path / "prompts.jsonl", f'{{"prompt": "fine"}}\n\n{line}\n')
    assert phrase in str(caught.value)


KEYS = st.sampled_from(["prompt", "text", "input", "messages", "body", "role", "content", "system", "max_new_tokens"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.just("user"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(row=st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_line_gives_one_prompt_or_our_own_error(tmp_path_factory, row):
    try:
        [prompt] = read(tmp_path_factory.getbasetemp() / "any.jsonl", json.dumps(row))
    except InputError as error:
        place = error.place
    else:
        place = "line 1" if prompt.text.strip() else None
    assert place == "line 1"


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(texts=st.lists(st.text().filter(str.strip), max_size=4), escaped=st.booleans())
def test_any_text_arrives_unchanged(tmp_path_factory, texts, escaped):
    lines = "\n".join(json.dumps({"prompt": text}, ensure_ascii=escaped) for text in texts)
    assert [prompt.text for prompt in read(tmp_path_factory.getbasetemp() / "any.jsonl", lines)] == texts
