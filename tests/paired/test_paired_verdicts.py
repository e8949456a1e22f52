"""A paired run gives each test the verdict that a saved run would."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from kernel_files import dataset, definition, entry, file


def change(verdict, metric="energy"):
    return verdict["changes"][metric]


@pytest.mark.parametrize("flags", [(), ("-n2",)], ids=["alone", "xdist"])
def test_each_kind_of_difference_between_the_sides(project, flags):
    common = """
        def test_dearer(energybench): energybench.pedantic(work.burn, units={"token": lambda _: 4})
        def test_same(energybench):
            energybench(lambda: work.burn(0.002 / work.COST))
            assert energybench.result.metrics["energy"].value > 0
        def test_cheaper(energybench): energybench(lambda: work.burn(0.004 / work.COST**2))
        def test_other_inputs(energybench): energybench.pedantic(work.burn, fingerprint=str(work.COST))
        def test_mended(energybench):
            energybench(work.burn)
            assert work.COST == 2, "the old fault"
        def test_now_skips(energybench):
            energybench(work.burn) if work.COST == 1 else pytest.skip("no longer")
        def test_always_skips(energybench): pytest.skip("never")
        def test_breaks(energybench): energybench(lambda: work.burn() or 1 / (2 - work.COST))
        def test_plain(): assert work.COST == 2
    """
    project.work(1)
    project.tests(common + "    def test_gone(energybench): energybench(work.burn)")
    project.commit()
    project.work(2)
    project.tests(common)
    result = project.run(*flags, "--junitxml=../junit.xml", "--energybench-report=../report.md", new_process=True)

    result.assert_outcomes(passed=3, failed=5, skipped=1)
    assert project.statuses() == {
        "test_dearer": "regressed",
        "test_same": "unchanged",
        "test_cheaper": "improved",
        "test_other_inputs": "not comparable",
        "test_mended": "not comparable",
    }
    verdicts = project.verdicts()
    for metric in ("energy", "energy_per_token"):
        assert change(verdicts["test_dearer"], metric)["share"] == pytest.approx(1, abs=0.1)
    assert verdicts["test_dearer"]["pairing"]["turns"] == "blocks"
    assert "on the base, it fails: AssertionError: the old fault" in verdicts["test_mended"]["reason"]
    assert "baseline," not in verdicts["test_other_inputs"]["reason"]
    result.stdout.fnmatch_lines(
        ["FAILED *test_now_skips", "  it is in the baseline but now*", "Vanished: test_it.py::test_gone*"]
    )
    junit = ElementTree.parse(project.path.parent / "junit.xml")
    assert junit.find(".//*[@name='test_dearer']//*[@name='energy_verdict']").attrib["value"] == "regressed"
    assert "against main (" in (project.path.parent / "report.md").read_text()


@pytest.mark.thorough
def test_a_window_alternates_in_whole_runs(project):
    project.work(1)
    project.tests("""
        def test_it(energy_meter):
            with open(os.environ["ORDER"], "a") as log:
                print(work.COST, end="", file=log)
            with energy_meter.window():
                work.burn(0.15)
    """)
    project.commit()
    project.work(3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORDER", str(order := project.path.parent / "order"))
        project.run("--energybench-max-time=4").assert_outcomes(failed=1)
    (verdict,) = project.verdicts().values()
    assert (verdict["status"], verdict["pairing"]["turns"]) == ("regressed", "runs")
    assert "whole runs" in str([record["notes"] for record in project.records().values()])
    assert change(verdict)["share"] == pytest.approx(2, abs=0.2)
    assert order.read_text().startswith("3" + "1331")


@pytest.mark.thorough
def test_what_cannot_be_held_twice_alternates_in_whole_runs(project, monkeypatch):
    monkeypatch.setenv("CARD", str(project.path.parent / "card"))
    project.work(1)
    project.tests("""
        @pytest.fixture(scope="session")
        def whole_card():
            os.mkdir(os.environ["CARD"])
            yield
            os.rmdir(os.environ["CARD"])

        def test_large(energybench, whole_card): energybench(work.burn)
        def test_after(whole_card): assert os.path.exists(os.environ["CARD"])
    """)
    project.commit()
    project.work(3)
    project.run().assert_outcomes(passed=1, failed=1)
    (verdict,) = project.verdicts().values()
    assert verdict["status"] == "regressed"
    assert "could not be held at once" in str([record["notes"] for record in project.records().values()])


def test_parameters_are_followed_and_a_new_test_may_be_named(project):
    source = """
        @pytest.mark.parametrize("size", {})
        def test_it(energybench, size): energybench(work.burn, size["s"])
    """
    project.work(1)
    project.tests(source.format([{"s": 0.001}, {"s": 0.004}]))
    project.commit()
    project.tests(source.format([{"s": 0.004}, {"s": 0.002}, {"s": 0.001}]))
    project.write("test_new.py", "def test_new(energybench): energybench(sum, [1])")
    project.run(str(project.path / "test_it.py::test_it"), "test_new.py::test_new").assert_outcomes(passed=4)
    assert list(project.statuses().values()) == ["unchanged", "new", "unchanged", "new"]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def test_renamed(energybench): energybench(work.burn)", "REGRESSED *"),
        ("def test_it(energybench): assert work.COST == 2; energybench(work.burn)", "*not new*on the base, it fails*"),
        ("def test_it(energybench): pytest.skip('no triton')", "*not new*on the base, it skips: *no triton*"),
        ("def test_it(energybench): pass", "*not new*on the base, it measures nothing*"),
        ("import not_installed", "*test_it.py cannot be collected in the base: ModuleNotFoundError*"),
        ("def test_plain(): pass", "*nothing was compared*"),
    ],
    ids=["renamed", "fails", "skips", "measures nothing", "collection error", "no energy test"],
)
def test_what_the_base_could_not_measure_fails_until_it_is_accepted(project, source, said):
    project.work(1)
    project.tests(source)
    project.commit()
    project.work(2)
    project.tests()
    result = project.run()
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines([said])
    result.stdout.no_fnmatch_line("*accept='[*]'*")
    assert project.run("--energybench-accept=test_it.py::test_it").ret == pytest.ExitCode.OK


def test_a_paired_run_is_saved_and_serves_as_a_baseline(dearer):
    dearer.run("--benchmark-save=change", "--energybench-accept=test_it").assert_outcomes(passed=1)
    dearer.run("--benchmark-compare", against=None).assert_outcomes(passed=1)
    assert dearer.statuses() == {"test_it": "unchanged"}


@pytest.mark.parametrize("against", ["main", "../clone"])
@pytest.mark.thorough
def test_kernels_share_a_tensor_file_that_git_does_not_track(project, against):
    import safetensors.torch
    import torch

    project.work(1)
    project.write(".gitignore", "blobs/")
    project.write("op.definition.json", json.dumps(definition()))
    project.write("data.json", json.dumps(dataset(entry(x=file("blobs/x.safetensors", tensor_key="x")))))
    project.write(
        "conftest.py",
        """
        import work
        from pytest_energybench import kernel

        @kernel("op")
        def doubled(x):
            work.burn()
            return x + x
    """,
    )
    project.commit()
    project.git("clone", ".", "../clone")
    (project.path / "blobs").mkdir()
    safetensors.torch.save_file({"x": torch.randn(4, 64)}, project.path / "blobs/x.safetensors")
    project.work(3)
    project.run("data.json", "-k", "doubled", "--energybench-device=cpu", "--energybench-cache=warm", against=against)
    assert list(project.statuses().values()) == ["regressed"]


def test_an_engines_tokens_and_phases_are_compared(project):
    project.work(1)
    project.write("datasets/chat.yaml", "batch_size: 1\ndataset: {synthetic: {n: 2, input_len: 4, output_len: 3}}")
    project.write(
        "conftest.py",
        """
        import work
        from pytest_energybench import engine

        @engine
        def mine(config):
            return lambda prompts: [work.burn(0.001 * one.max_new_tokens) or one.max_new_tokens for one in prompts]
    """,
    )
    project.commit()
    project.work(2)
    project.run("--energybench-compare-fail=tokens_per_second:10%").assert_outcomes(failed=1)
    (verdict,) = project.verdicts().values()
    for metric in ("energy_per_token", "prefill_energy", "decode_energy"):
        assert change(verdict, metric)["share"] == pytest.approx(1, abs=0.2)
    assert change(verdict, "tokens_per_second")["share"] < 0


@pytest.mark.parametrize("is_shared", [False, True], ids=["a server each", "one for both"])
@pytest.mark.thorough
def test_servers(project, is_shared, monkeypatch):
    script = (Path(__file__).parents[1] / "models/scripted_server.py").read_text()
    project.write("server.py", script)
    config = "model: plain\nbackend: openai\ndataset: {synthetic: {n: 1, input_len: 4, output_len: 8}}"
    project.write("datasets/chat.yaml", config)
    project.write(
        "conftest.py",
        """
        import os, subprocess, sys, pytest

        @pytest.fixture(scope="session")
        def base_url():
            if "SHARED" in os.environ:
                yield os.environ["SHARED"]
                return
            with subprocess.Popen([sys.executable, "server.py"], stdout=subprocess.PIPE) as server:
                yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
                server.kill()
    """,
    )
    project.commit()
    project.write("server.py", script.replace("thread_time() + seconds", "thread_time() + 5 * seconds"))
    if is_shared:
        server = project.pytester.popen([sys.executable, project.path / "server.py"], stdin=None)
        monkeypatch.setenv("SHARED", f"http://127.0.0.1:{int(server.stdout.readline())}/v1")
    try:
        project.run(new_process=True)
    finally:
        if is_shared:
            server.kill()
            server.communicate()
    (record,) = project.records().values()
    assert record["verdict"]["failed"]
    assert record["verdict"]["codes"] == ["same-server" if is_shared else "change"]


@pytest.mark.thorough
def test_a_stock_benchmark_can_be_run_again_and_again_by_the_followers(project):
    project.work(1)
    project.tests("""
        @pytest.fixture
        def whole_card():
            os.mkdir(os.environ["CARD"])
            yield
            os.rmdir(os.environ["CARD"])

        def test_it(benchmark, whole_card): benchmark(work.burn)
    """)
    project.commit()
    project.work(3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CARD", str(project.path.parent / "card"))
        project.run("--energybench-all", "--benchmark-max-time=0.01")
    assert project.statuses() == {"test_it": "regressed"}


@pytest.mark.parametrize("reads", ["", "energybench.result.metrics['energy']"], ids=["plain", "reads its results"])
@pytest.mark.thorough
def test_each_of_a_tests_calls_meets_the_bases_of_that_name(project, reads):
    def tests(*costs):
        calls = (
            f"    energybench.pedantic(work.burn, ({cost / 500},), name={name!r}); {reads}" for name, cost in costs
        )
        project.tests("\n".join(["def test_it(energybench):", *calls]))

    project.work(1)
    tests(("first", 1), ("same", 2), ("dearer", 1), ("lost", 1))
    project.commit()
    tests(("first", 1), ("dearer", 2), ("same", 2), ("added", 1))
    result = project.run()
    assert project.statuses() == {
        "test_it": "unchanged",
        "test_it#dearer": "regressed",
        "test_it#same": "unchanged",
        "test_it#added": "new",
    }
    result.stdout.fnmatch_lines(["REGRESSED *#dearer", "  its call 'lost' is in the baseline, but was not made*"])
