"""Paired runs on the rig, whose true energies are known."""

import pytest

pytestmark = pytest.mark.rig

ON_THE_GPU = ("--energybench-gpus=0", "--energybench-compare-fail=energy:3%")
TESTS = """
gpu = rig.Gpu(0)

def measure(energybench, call, **more): energybench.pedantic(call, sync=gpu.synchronize, **more)

def test_same(energybench): measure(energybench, lambda: (gpu.launch(400, 0.015), gpu.launch(150, 0.035)))
def test_power(energybench): measure(energybench, lambda: gpu.launch(300 * work.COST, 0.002))
def test_time(energybench): measure(energybench, lambda: gpu.launch(300, 0.002 * work.COST))
"""


@pytest.mark.thorough
def test_power_and_time_are_told_apart_while_the_card_warms(project, gpus):
    gpus("h100", leak_w_per_k=0.2)
    project.work(1)
    project.tests(TESTS, imports="rig, work")
    project.commit()
    project.work(1.1)
    project.run(meter=ON_THE_GPU, new_process=True).assert_outcomes(passed=1, failed=2)
    truths = {"test_same": (0, 0), "test_power": (0.1, 0), "test_time": (0, 0.1)}
    for name, verdict in project.verdicts().items():
        shares = [verdict["changes"][metric]["share"] for metric in ("power", "time")]
        assert shares == pytest.approx(truths[name], abs=0.025)
        assert verdict["pairing"]["turns"] == "blocks"
    assert "another process" not in str(project.records())
    assert project.records()["test_time"]["metrics"]["energy"]["value"] == pytest.approx(300 * 0.0022, rel=0.05)


@pytest.mark.thorough
def test_a_small_rise_is_caught_at_the_cap_of_a_card_whose_clock_keeps_hunting(project, gpus):
    gpus("h100-validated")
    project.work(1)
    project.tests(
        """
        gpu = rig.Gpu(0)
        def test_it(energybench): energybench.pedantic(lambda: gpu.launch(770, 0.002 * work.COST), sync=gpu.synchronize)
    """,
        imports="rig, work",
    )
    project.commit()
    project.work(1.03)
    gate = (ON_THE_GPU[0], "--energybench-compare-fail=energy:1%", "--energybench-max-time=10")
    project.run(meter=gate, new_process=True).assert_outcomes(failed=1)
    verdict = project.verdicts()["test_it"]
    assert verdict["status"] == "regressed"
    assert verdict["changes"]["energy"]["share"] == pytest.approx(0.03, abs=0.01)


@pytest.mark.thorough
def test_light_work_is_not_called_idle_before_the_utilisation_could_show_it(project, gpus):
    gpus("h100-sxm", tail_w=0, step_share=0)
    project.work(1)
    project.tests(
        """
        gpu = rig.Gpu(0)
        @pytest.mark.parametrize("number", range(2))
        def test_it(energybench, number): energybench.pedantic(lambda: gpu.launch(117, 0.002), sync=gpu.synchronize)
    """,
        imports="pytest, rig",
    )
    project.commit()
    project.run(meter=ON_THE_GPU, new_process=True).assert_outcomes(passed=2)


@pytest.mark.parametrize("on_the_gpu", [1, 2], ids=["the base", "the change"])
@pytest.mark.thorough
def test_work_that_moved_to_another_device_is_not_comparable(project, gpus, on_the_gpu):
    gpus("h100")
    project.work(1)
    project.tests(
        f"""
        gpu = rig.Gpu(0)
        def test_it(energybench):
            call = (lambda: gpu.launch(300, 0.002)) if work.COST == {on_the_gpu} else work.burn
            energybench.pedantic(call, sync=gpu.synchronize)
    """,
        imports="rig, work",
    )
    project.commit()
    project.work(2)
    project.run(meter=(ON_THE_GPU[1], "--energybench-max-time=1"), new_process=True).assert_outcomes(failed=1)
    assert project.verdicts()["test_it"]["codes"] == ["other-meter"]


def test_candidates_in_one_process(pytester, gpus):
    gpus("a100", leak_w_per_k=0)
    script = """
        import sys, rig
        from pytest_energybench import compare_energy

        gpu = rig.Gpu(0)
        candidates = {f"{watts} W": lambda watts=watts: gpu.launch(watts, 0.002) for watts in (200, 240, 170)}
        changes = compare_energy(candidates, sync=gpu.synchronize, gpus=0).changes
        assert {"pytest", "torch"}.isdisjoint(sys.modules)
        print(*(f"{one.status} {one.share}" for one in changes.values()))
    """
    words = pytester.runpython(pytester.makepyfile(script)).outlines[-1].split()
    assert words[::2] == ["regressed", "improved"]
    assert list(map(float, words[1::2])) == pytest.approx([0.2, -0.15], abs=0.025)
