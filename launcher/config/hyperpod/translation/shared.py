"""Translates what LLMFT and verl say in much the same way: data, the output folder, LoRA and DPO."""

from collections.abc import Mapping

from launcher.config.hyperpod.translation.ledger import Ledger
from launcher.config.hyperpod.version_two import SAGEMAKERS_OUTPUT
from launcher.settings.dotted import get, items, merge
from launcher.settings.training import ALL_LINEAR
from validations.types import unspell

_HALF_AN_FP32_STEP = 2**-25
"""No fp32 weight moves if it shrinks by less than this share."""


def data(
    ledger: Ledger, train: str, validation: str, train_share: str, columns: Mapping[str, object]
) -> None:
    """`columns` maps our name of each column to the user's."""
    renamed = {ours: theirs for ours, theirs in columns.items() if theirs not in (None, ours)}
    files, held_out = items(ledger.take(train)), items(ledger.take(validation))
    if len(files) > 1:
        ledger.set("model.data.mixture", [{"path": file, "columns": renamed} for file in files], train)
    else:
        ledger.set("model.data.train_dir", next(iter(files), None), train)
        ledger.origins.setdefault(f"{ledger.section}.model.data.train_dir", ledger.full(train))
    ledger.set("model.data.columns", renamed or None, train)
    if len(held_out) > 1:
        ledger.refuse(validation, "names several files", "Name their folder, or a pattern")
    elif held_out:
        ledger.set("model.data.val_dir", held_out[0], validation)
    else:
        ledger.set("model.data.val_share", round(1 - ledger.number(train_share, 1), 9), train_share)


def output(ledger: Ledger, key: str) -> None:
    folder = str(ledger.take(key, SAGEMAKERS_OUTPUT))
    if folder.rstrip("/") != SAGEMAKERS_OUTPUT and "${" not in folder:
        ledger.set("exp_manager.exp_dir", folder, key)


def warm_up_share(ledger: Ledger, key: str) -> None:
    if (share := ledger.number(key, 0)) >= 1:
        ledger.refuse(key, "leaves no step at the full rate", "Use a share below 1")
    ledger.set("model.optim.sched.warmup_steps", share, key)


def lora_layers(ledger: Ledger, section: str) -> None:
    """Translates the keys that both trainers hand to PEFT under its own names."""
    targets = ledger.take(key := f"{section}.target_modules", ALL_LINEAR)
    if isinstance(targets, list):
        ledger.set("model.peft.target_modules", targets, key)
    elif targets != ALL_LINEAR and not get(ledger.given, "model.peft.target_modules"):
        ledger.set(
            "model.peft.args.target_modules", targets, key
        )  # PEFT reads a text as a regular expression.
    for name in ("exclude_modules", "target_parameters"):
        ledger.copy(f"{section}.{name}", f"model.peft.args.{name}")
    ledger.copy(f"{section}.lora_dropout", "model.peft.dropout")


def weight_decay(ledger: Ledger, key: str, default: float) -> None:
    """Translates the decay once the rate and the adapter are known. Ours spares biases and norms, and verl's none."""
    decay, model = ledger.number(key, default), merge(ledger.ours, ledger.given).get("model")
    ledger.set("model.optim.weight_decay", decay, key)
    rate = unspell(get(model, "optim.lr"))
    is_lost_in_rounding = isinstance(rate, int | float) and rate * decay < _HALF_AN_FP32_STEP
    if decay and not is_lost_in_rounding and get(model, "peft.peft_type") != "lora":
        ledger.approximate(key, "model.optim.weight_decay", decay, "biases and norms do not decay here")


def dpo(ledger: Ledger, section: str) -> None:
    ledger.copy(f"{section}.beta", "dpo.beta")
    # Trainers disagree on whether IPO divides by the length, and theirs are not published.
    ledger.require(f"{section}.loss_type", "sigmoid", "hinge")
    if ledger.peek(f"{section}.loss_type") == "hinge":
        ledger.copy(f"{section}.loss_type", "dpo.loss_type")
    ledger.require(f"{section}.label_smoothing", 0)
    ledger.require(f"{section}.reference_free", False)
    without_router_loss(ledger, f"{section}.beta")


def without_router_loss(ledger: Ledger, origin: str) -> None:
    """TRL would add a mixture of experts' balancing loss, which these trainers leave out."""
    ledger.set("trainer.args.router_aux_loss_coef", 0.0, origin)
