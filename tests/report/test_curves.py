import json
import math

from launcher.report.curves import MOST_FIGURES, read_curves


def read(tmp_path, lines, most=100):
    file = tmp_path / "metrics.jsonl"
    file.write_bytes(b"".join(x if isinstance(x, bytes) else json.dumps(x).encode() + b"\n" for x in lines))
    return read_curves(file, most)


def test_a_long_curve_is_thinned_and_keeps_its_ends_spikes_and_gaps(tmp_path):
    odd = {1234: 99.0, 7777: -5.0, 15000: math.nan}
    lines = [{"step": step, "loss": odd.get(step, 2 + math.sin(step))} for step in range(20_000)]
    curve = read(tmp_path, lines).by_name["loss"]
    steps = [step for step, _ in curve.points]
    assert 50 < len(steps) <= 100
    assert (steps[0], steps[-1], steps) == (0, 19_999, sorted(set(steps)))
    assert {(1234, 99.0), (7777, -5.0), (15000, None)} <= set(curve.points)


def test_a_restart_replaces_the_steps_after_its_checkpoint(tmp_path):
    lines = [{"step": step, "loss": loss} for step, loss in [(1, 5), (2, 4), (3, 9), (4, 9), (3, 3)]]
    assert read(tmp_path, lines).by_name["loss"].points == [(1, 5), (2, 4), (3, 3)]


def test_what_is_no_figure_is_left_out_and_broken_lines_are_counted(tmp_path):
    curves = read(
        tmp_path,
        [
            b'\xef\xbb\xbf{"step": 1, "loss": 2, "note": "text", "flag": true, "nested": {"a": 1}}\r\n',
            b"\n",
            b"[1, 2]\n",
            b"\xff\x00 not JSON\n",
            b"[" * 100_000 + b"\n",
            {"step": 2, "loss": math.inf},
            {"step": 3, "loss": 10**400},
            b'{"step": 4, "lo',
        ],
    )
    assert {name: curve.points for name, curve in curves.by_name.items()} == {
        "loss": [(1, 2), (2, None), (3, None)]
    }
    assert curves.unreadable_lines == 3


def test_lines_without_a_step_are_numbered(tmp_path):
    assert read(tmp_path, [{"a": 5}, {"step": "last", "a": 6}]).by_name["a"].points == [(1, 5), (2, 6)]


def test_numbers_written_as_text_are_numbers(tmp_path):
    lines = [{"step": "10", "loss": "0.250"}, {"step": "20", "loss": "nan"}]
    assert read(tmp_path, lines).by_name["loss"].points == [(10, 0.25), (20, None)]


def test_the_number_of_figures_is_bounded(tmp_path):
    curves = read(tmp_path, [{f"sample_{n}": n} for n in range(MOST_FIGURES + 1)])
    assert (len(curves.by_name), curves.has_more_figures) == (MOST_FIGURES, True)
