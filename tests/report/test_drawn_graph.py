"""The plan and the report draw what waits for what."""

import re
from itertools import combinations
from textwrap import dedent

from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.cli.graph_view import draw_graph
from launcher.cli.main import main
from launcher.report.graph_layout import lay_out
from tests.support.gated_stages import gated_stages


def test_a_lane_runs_from_a_stage_to_the_last_that_waits_for_it():
    edges = {"a": [], "b": [], "lone": [], "c": ["a"], "d": ["a", "b"], "e": ["a", "b", "c", "d"]}
    expected = """\
        o      a
        |
        | o    b     reused
        | |
        | | o  lone
        | |
        +-|-o  c     waits for a
        | | |
        o-' |  d     waits for a, b
        |   |
        o---'  e     waits for c, d"""
    assert draw_graph(edges, ["b"]) == dedent(expected)


def test_the_plan_draws_a_graph_and_leaves_a_chain_to_its_table(launcher, capsys):
    launch = [
        *gated_stages(launcher, a="", b="", c="a,b"),
        f"base_results_dir={launcher.results}",
        "dry_run=true",
    ]
    assert main(launch) == 0
    assert "o-'  c  waits for a, b\n" in capsys.readouterr().out
    assert main([*launch, "schedule=chain"]) == 0
    assert "waits for" not in capsys.readouterr().out


def test_the_report_has_an_arrow_for_each_edge_that_no_other_implies(launcher):
    run = launcher.dry_run(*gated_stages(launcher, a="", b="", c="a,b", d="a,c"))
    assert main(["report", str(run)]) == 0
    arrows = re.findall(r"<title>(\w+) waits for (\w+)</title>", (run / "report.html").read_text())
    assert arrows == [("c", "a"), ("c", "b"), ("d", "c")]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sets(st.integers(0, 7), max_size=3), min_size=1, max_size=8))
def test_no_box_covers_another_or_lies_in_an_arrows_way(wanted):
    edges = {}
    for position, own in enumerate(wanted):
        direct = {str(n) for n in own if n < position}
        edges[str(position)] = sorted(direct.union(*(edges[name] for name in direct)))
    boxes = lay_out(edges)
    assert all((one.x, one.y) != (other.x, other.y) for one, other in combinations(boxes.values(), 2))
    for box in boxes.values():
        for start in map(boxes.get, box.arrows):
            assert start.x < box.x
            assert not any(other.y == start.y and start.x < other.x < box.x for other in boxes.values())
