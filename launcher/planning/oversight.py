"""Adds `budget` and `notify` to a plan, and refuses them where the cluster could not keep to them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from launcher.plan import Budget, Plan
from launcher.planning.schema import Config
from launcher.settings.dotted import is_under
from launcher.stages.node_setup import OnNodes
from validations.errors import Fault
from validations.forecast import total_of
from validations.secrets import Secret


def with_oversight(config: Config, plan: Plan, faults: list[Fault]) -> Plan:
    launch = config.launch
    if plan.jobs[0].stage_class == OnNodes.__name__:
        # A site's defaults are meant for its runs.
        typed = sorted(key for key in config.typed if is_under(key, ("budget", "notify")))
        faults += (Fault(key, "is for runs, and on-nodes makes none", "Remove it") for key in typed)
        return plan
    hours, dollars = launch.budget.hours, launch.budget.dollars
    grace = getattr(config.cluster.settings, "grace_period", None)
    webhooks = tuple(one.variable for one in launch.notify if isinstance(one, Secret))
    plan = replace(
        plan,
        jobs=tuple(
            replace(job, secrets=tuple(dict.fromkeys((*job.secrets, *webhooks)))) for job in plan.jobs
        ),
        budget=Budget(hours, dollars, grace) if hours or dollars else None,
        webhooks=webhooks,
        mail=tuple(one for one in launch.notify if isinstance(one, str)),
    )
    faults += _faults(config, plan)
    return plan


def _faults(config: Config, plan: Plan) -> Iterator[Fault]:
    cluster, name = config.cluster, config.cluster_name
    if plan.budget and plan.budget.dollars:
        for instance in dict.fromkeys(job.instance.name for job in plan.jobs if job.dollars_per_hour is None):
            cure = f"Set it in `prices`, for a node's hour: prices.{instance}=2.5. Or use budget.hours"
            yield Fault("budget.dollars", f"the price of {instance} is unknown", cure, plan.budget.dollars)
    if plan.budget and not cluster.shared_place(plan):
        problem = f"these jobs on {name} keep no files, so a restart would forget what was spent"
        yield Fault("budget", problem, cluster.how_to_share)
    if plan.mail and not cluster.sends_mail:
        problem = f"has a mail address, and only Slurm sends mail, not {name}"
        yield Fault("notify", problem, "Give a webhook's URL, or notify=null")
    if len(plan.jobs) > 1 and plan.webhooks and not cluster.shared_place(plan):
        problem = f"these jobs on {name} share no files, so none would know that the run has ended"
        yield Fault("notify", problem, cluster.how_to_share)


def sweep_faults(points: Sequence[tuple[Config, Plan]]) -> Iterator[Fault]:
    """A sweep has one budget and one voice, so its points must see each other."""
    (first, plan), cure = points[0], "Launch them as separate runs or sweeps"
    for key in ("budget", "notify"):
        if any(getattr(config.launch, key) != getattr(first.launch, key) for config, _ in points):
            yield Fault(key, "has one value for the whole sweep, and the points' configs differ in it", cure)
    for key in [key for key, value in (("budget", plan.budget), ("notify", plan.webhooks)) if value]:
        places = {(config.cluster_name, config.cluster.shared_place(own)) for config, own in points}
        if not all(place for _, place in places):
            yield Fault(
                key, "is for the whole sweep, and its points share no files", first.cluster.how_to_share
            )
        elif len(places) > 1:
            yield Fault(
                key, "is for the whole sweep, and its points keep their results in different places", cure
            )


def budget_warnings(plans: Sequence[Plan]) -> Iterator[str]:
    """Warns of each limit that the forecast passes. The plans are those of one run or one sweep."""
    total = total_of(job for plan in plans for job in plan.to_run)
    for unit, forecast in (("hours", total.hours), ("dollars", total.dollars)):
        limit = getattr(plans[0].budget, unit, None) if plans else None
        if limit and forecast and forecast.high > limit:
            verdict = "is over" if forecast.middle > limit else "may pass"
            low, middle, high = (f"{one:,.0f}" if one >= 100 else f"{one:.2g}" for one in forecast.figures)
            yield (
                f"the forecast of {middle} {unit} ({low} to {high}) {verdict} budget.{unit}={limit:g}. "
                "At the budget, training takes a checkpoint and stops."
            )
