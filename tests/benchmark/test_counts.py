"""The counts for an accelerator, on cases that can be worked out by hand."""

import pytest

from uc_jax import InputError, experiments
from uc_jax.benchmark import launches, schedule, suite

PROGRAM = """HloModule m
%fused (p: f32[2]) -> f32[2] {
  ROOT %a = f32[2]{0} add(%p, %p)
}
%called (p: f32[2]) -> f32[2] {
  %f = f32[2]{0} fusion(%p), kind=kLoop, calls=%fused
  ROOT %g = (f32[2]{0}, s8[4]{0}) custom-call(%f), custom_call_target="__cublas$gemm"
}
%block (p: (f32[2])) -> (f32[2]) {
  %p = (f32[2]{0}) parameter(0)
  %x = f32[2]{0} get-tuple-element(%p), index=0
  %c = f32[2]{0} call(%x), to_apply=%called
  %d = f32[2]{0} copy(%c)
  %e = f32[2]{0} fusion(%d), kind=kLoop, calls=%fused, metadata={op_name="jit(f)/while(x)"}
  ROOT %t = (f32[2]{0}) tuple(%e)
}
%round (p: f32[2]) -> f32[2] {
  ROOT %f = f32[2]{0} fusion(%p), kind=kLoop, calls=%fused
}
%tick (p: f32[2]) -> f32[2] {
  %w = (f32[2]{0}) while(%p), condition=%c, body=%block, config={"known_trip_count":{"n":"8"}}
  ROOT %f = f32[2]{0} fusion(%w), kind=kLoop, calls=%fused
}
%end (p: f32[2]) -> f32[2] {
  %w = f32[2]{0} while(%p), condition=%c, body=%tick
  %g = f32[2]{0} copy(%w)
  ROOT %v = f32[2]{0} while(%g), condition=%c, body=%round
}
ENTRY %main (p: f32[2]) -> f32[2] {
  ROOT %w = f32[2]{0} while(%p), condition=%c, body=%end
}
"""


def test_the_launches_of_each_loop_are_counted():
    assert launches.read_launches(PROGRAM) == (4 / 16, 2, 1)


def test_a_replay_counts_the_ticks_and_rounds_that_the_runs_need(monkeypatch):
    monkeypatch.setattr(schedule, "lane_count", lambda *_: 2)
    config = experiments.SweepConfig(input_dims=(2,), sizes=(128, 300, 640))
    runs = {(2, "validation", 640, 0): 7, (2, "margin", 300, 0): 2, (2, "margin", 128, 0): 30}
    epochs = {run: runs[run] for run in config.runs() if run in runs}
    # One lane takes 7 × 4 ticks. The other takes 2 × 3, waits 8 for the host, and takes 30 × 1.
    ends = {*range(4, 29, 4), 3, 6, *range(15, 45)}
    steps, rows = 7 * 512 + 2 * 300 + 30 * 128, 7 * 128 + 2 * 300 + 30 * 128
    expected = steps / (44 * 2 * 128), len(ends) * 2 * 256 / rows, 44 / 30
    assert schedule.replay(config, epochs, 1) == pytest.approx(expected)
    assert schedule.replay(config, epochs, 3).ticks == 1


def test_a_release_must_be_a_checkout(tmp_path):
    with pytest.raises(InputError, match="checkout"):
        suite.BenchmarkConfig(release=str(tmp_path))
