"""A cold cache is true, or is not claimed."""

import pytest
import torch
from kernel_files import RANDOM, entry, file, tensor
from safetensors.torch import save_file

from pytest_energybench.system import device

CACHE_BYTES, PAGES, WIDTH, PAGES_READ = 2**17, 4096, 64, 64
TOUCHED_BYTES = PAGES_READ * WIDTH * 4


@pytest.fixture
def paged(repo, monkeypatch):
    """A table of eight times the cache, of which a call reads one row in 64."""
    monkeypatch.setattr(device, "cache_bytes", lambda _: CACHE_BYTES)

    def measure(body, *flags, kernels=""):
        save_file({"pages": torch.arange(0, PAGES, PAGES // PAGES_READ)}, "pages")
        inputs = {"table": tensor(PAGES, "d"), "pages": tensor("n", dtype="int64")}
        repo.simple(kernels, entry(PAGES_READ, table=RANDOM, pages=file("pages")), body=body, inputs=inputs)
        return repo.measure(*flags)

    return measure


@pytest.mark.parametrize(
    "body",
    ["table[pages]", "table[: len(pages)].exp()", "table[pages].softmax(-1)", "table.index_fill_(0, pages, 1)[pages]"],
)
def test_a_large_input_of_which_a_call_touches_little_gets_enough_copies(paged, body):
    record = paged(body).record("reference")
    assert record["method"]["cache"] == "cold"
    assert CACHE_BYTES <= record["details"]["input_copies"] * TOUCHED_BYTES <= 16 * CACHE_BYTES


def test_a_large_input_that_is_read_whole_needs_one_copy(paged):
    record = paged("table.view(-1, len(pages), 64).sum(0)").record("reference")
    assert (record["method"]["cache"], record["details"]["input_copies"]) == ("cold", 1)


def test_where_the_copies_do_not_fit_cold_is_not_claimed_and_a_cold_baseline_still_compares(paged, monkeypatch):
    paged("table[pages]", "--benchmark-save=cold")
    monkeypatch.setattr(device, "available_bytes", lambda _: 2**23)
    record = paged("table[pages]", "--benchmark-compare").record("reference")
    assert (record["method"]["cache"], record["details"]["input_copies"]) == ("maybe-warm", 1)
    assert any("may be warm: a call was seen to touch only" in note for note in record["notes"])
    assert "energy" in record["verdict"]["changes"]
    assert any("input_copies changed" in note for note in record["verdict"]["notes"])


def test_what_a_factory_holds_is_not_claimed_to_be_cold(paged, capsys):
    source = 'held = kernel("op", factory=True)(lambda table: lambda pages: table[pages])'
    assert paged("table[pages]", kernels=source).record("held")["method"]["cache"] == "maybe-warm"
    assert "against reference" in capsys.readouterr().out


def test_the_probe_leaves_the_inputs_as_they_were_and_spares_a_kernel_that_checks_them(paged):
    source = """
        @kernel("op")
        def wary(table, pages):
            assert table.abs().max() < 6
            return table[pages]
    """
    paged("table[pages]", kernels=source).assert_passed(2)
