"""Ranks the hardware that fits a training stage, by hours and by dollars."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from launcher.cli.forecast_view import as_json, dollars_text, time_text
from launcher.cli.output import table
from launcher.plan import Job
from launcher.planning.forecasting.forecaster import Forecaster
from launcher.planning.prices import price_of
from launcher.stages.training.fitting import Proposal
from validations.forecast import Forecast, Range

_TOKENS, _EXAMPLES = (10**9, "a billion tokens"), (10**6, "a million examples")


@dataclass(frozen=True)
class Option:
    proposal: Proposal
    forecast: Forecast
    hours: Range | None
    dollars: Range | None
    unit: str
    """The two figures are for this much training: the whole stage, if its steps are known."""

    @classmethod
    def of(cls, proposal: Proposal, job: Job, forecaster: Forecaster) -> "Option":
        """`job` is that of the stage as it was typed."""
        stage = proposal.stage
        job = stage.job(replace(job, instance=stage.context.instance, config=stage.settings.saved()))
        forecast = forecaster.of(stage, job)
        if forecast.steps or not (forecast.seconds_per_step and forecast.work):
            return cls(proposal, forecast, forecast.hours, forecast.dollars, "the stage")
        amount, unit = _TOKENS if stage.rows else _EXAMPLES
        hours = forecast.seconds_per_step * (amount / forecast.work.batch / 3600)
        price = price_of(job, forecaster.config, stage.context.single_machine).dollars_per_hour
        return cls(proposal, forecast, hours, None if price is None else hours * (price * job.nodes), unit)


def ranked(options: Sequence[Option], figure: str) -> list[Option]:
    """Leaves out the options for which this figure is unknown."""
    known = (option for option in options if getattr(option, figure))
    return sorted(known, key=lambda option: getattr(option, figure).middle)


def ranking_as_json(options: Sequence[Option]) -> dict[str, Any]:
    return {
        f"by_{figure}": [
            {
                "instance_type": option.proposal.stage.context.instance.name,
                "nodes": option.proposal.stage.settings.trainer.num_nodes,
                "overrides": option.proposal.overrides,
                **as_json(option.forecast),
            }
            for option in ranked(options, figure)
        ]
        for figure in ("hours", "dollars")
    }


def ranking_lines(options: Sequence[Option]) -> list[str]:
    fastest, cheapest = ranked(options, "hours"), ranked(options, "dollars")
    if len(fastest) < 2:
        return []
    rows = [
        (
            option.proposal.hardware + ("" if option.proposal.overrides else " (as typed)"),
            place,
            time_text(option.hours),
            next((number for number, one in enumerate(cheapest, 1) if one is option), "-"),
            dollars_text(option.dollars),
        )
        for place, option in enumerate(fastest, 1)
    ]
    header = ("hardware", "by hours", "time", "by dollars", "dollars")
    return ["", f"What fits, ranked for {fastest[0].unit}:", table(header, rows)]
