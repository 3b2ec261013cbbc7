"""Takes out of a config what a later layer has displaced, so that the command line beats a recipe.

Merging settles one key that is set twice. This module settles different keys that speak of the same thing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from launcher.config.keys import defaults_of, types_at
from launcher.config.layers import Layers, Source
from launcher.settings.builtin_data import PREFIX
from launcher.settings.dotted import Tree, get, pop, put
from launcher.settings.token_batch import EXAMPLE_KEYS, TOKENS_KEY
from validations.errors import Fault
from validations.types import Settings, unspell

DEMO_LIMITS = ("trainer.max_steps", "trainer.limit_val_batches", "ppo.episodes")
"""In a shipped config, these hold only for its own data."""

_MODEL, _OWN_MODEL = "model.hf_model_name_or_path", "model.fallback"
_WIDTH, _FITS_WIDTH = "model.max_context_width", "model.fit_context_width"
_FITS_TOKENS = "model.fit_tokens_per_step"
_DATA_SECTIONS = ("model.data", "data")


@dataclass(frozen=True)
class Exclusive:
    """Lists keys of which only one can apply. The one from the latest layer stays."""

    keys: tuple[str, ...]
    refused_in: tuple[Source, ...] = (Source.FILE, Source.TYPED)
    """A layer from one of these sources may not set two of the keys."""
    keeps_first: bool = False
    """If true, the first key stays even where it loses, since other defaults follow from it."""
    unset: tuple[object, ...] = (None, "", {}, [])


@dataclass(frozen=True)
class Dependent:
    """Lists keys that describe what an owner key names. They are dropped when a later layer names something else."""

    owners: tuple[str, ...]
    """The first of these keys that is set is the owner."""
    keys: tuple[str, ...]


_LIBRARY_SPELLINGS = {
    "model.optim.lr": ("trainer.args.learning_rate",),
    "model.optim.name": ("trainer.args.optim",),
    "model.optim.weight_decay": ("trainer.args.weight_decay",),
    "model.optim.betas": ("trainer.args.adam_beta1", "trainer.args.adam_beta2"),
    "model.optim.sched.name": ("trainer.args.lr_scheduler_type",),
    "model.optim.sched.warmup_steps": ("trainer.args.warmup_steps",),
    "trainer.gradient_clip_val": ("trainer.args.max_grad_norm",),
    "trainer.log_every_n_steps": ("trainer.args.logging_steps",),
    "trainer.val_check_interval": ("trainer.args.eval_steps",),
    "model.peft.rank": ("model.peft.args.r",),
    "model.peft.alpha": ("model.peft.args.lora_alpha",),
    "model.peft.dropout": ("model.peft.args.lora_dropout",),
    "model.peft.target_modules": ("model.peft.args.target_modules",),
    "dpo.beta": ("trainer.args.beta",),
    "dpo.loss_type": ("trainer.args.loss_type",),
    **{f"grpo.{name}": (f"trainer.args.{name}",) for name in ("temperature", "top_k", "top_p")},
}

_EXCLUSIVE = (
    Exclusive(("trainer.max_steps", "trainer.max_epochs", "ppo.episodes")),
    Exclusive(("tokenizer.name_or_path", "tokenizer.vocab_size")),
    Exclusive(("mc4.weights", "mc4.sampling_exponent")),
    # The two of each of these pairs can agree, or their stage refuses them in words of its own.
    Exclusive(("model.global_batch_size", "trainer.accumulate_grad_batches"), refused_in=()),
    *(Exclusive((f"{data}.train_dir", f"{data}.mixture"), refused_in=()) for data in _DATA_SECTIONS),
    Exclusive(("entry_script", "entry_module"), refused_in=()),
    *(
        Exclusive((f"{data}.val_share", f"{data}.{name}"), (Source.TYPED,), unset=(None, "", 0))
        for data in _DATA_SECTIONS
        for name in ("val_dir", "val_split", "fallback.val_split")
    ),
    *(
        Exclusive((ours, theirs), (Source.TYPED,), keeps_first=True)
        for ours, spellings in _LIBRARY_SPELLINGS.items()
        for theirs in spellings
    ),
)

_DATA_SET_KEYS = ("revision", "subset", "split", "val_split")
_DEPENDENT = (
    Dependent((_MODEL, _OWN_MODEL), ("model.revision", "model.base_model_name_or_path")),
    Dependent((_WIDTH,), (_FITS_WIDTH,)),
    Dependent(("tokenizer.name_or_path",), ("tokenizer.revision",)),
    *(
        Dependent((f"{method}.reward_model.hf_model_name_or_path",), (f"{method}.reward_model.revision",))
        for method in ("grpo", "ppo")
    ),
    *(
        Dependent((f"{data}.{owner}",), tuple(f"{data}.{within}{name}" for name in _DATA_SET_KEYS))
        for data in _DATA_SECTIONS
        for owner, within in (("train_dir", ""), ("fallback.path", "fallback."))
    ),
    *(Dependent((f"{data}.fallback.path",), (f"{data}.fallback.max_lost_share",)) for data in _DATA_SECTIONS),
    *(
        Dependent((f"{part}.source",), tuple(f"{part}.{name}" for name in _DATA_SET_KEYS))
        for part in ("model", "dataset", "repository", "pile", "mc4")
    ),
)

_GIT = (Dependent(("repo_url_or_path",), ("branch", "commit")), Exclusive(("branch", "commit"), (), True))


@dataclass(frozen=True)
class Section:
    """Applies the rules to one top-level section of a config that is not yet validated, changing `tree` in place."""

    tree: Tree
    layers: Layers
    key: str
    find_model: Callable[[], type[Settings] | None]
    """This is called only where a rule may apply, since it imports the stage."""
    notes: list[str] = field(default_factory=list)
    """The plan shows these, where a key has displaced more than its name suggests."""

    def apply_precedence(self) -> Iterator[Fault]:
        rules: Sequence[Dependent | Exclusive] = _GIT if self.key == "git" else (*_DEPENDENT, *_EXCLUSIVE)
        for rule in rules:
            if isinstance(rule, Exclusive):
                yield from self._keep_latest(rule)
            else:
                self._drop_dependent(rule)
        yield from self._count_tokens_or_examples()
        if self._value(_MODEL) is None and self._rank(_MODEL) > self._rank(_OWN_MODEL):
            self._drop(_OWN_MODEL)
        if self._has_own_data():
            self.drop_demo_limits()
        if self._source(_WIDTH) is Source.SHIPPED and self._rank(_FITS_WIDTH) < 0 and self._has_other_model():
            put(self.tree, f"{self.key}.{_FITS_WIDTH}", True)

    def _count_tokens_or_examples(self) -> Iterator[Fault]:
        """Keeps the later way to count a batch. A recipe may give both: its examples serve where tokens cannot."""
        if unspell(self._value(TOKENS_KEY)) is None or not self._is_ours(TOKENS_KEY):
            return
        rank, size = self._rank(TOKENS_KEY), EXAMPLE_KEYS[0]
        if self._rank(_FITS_TOKENS) < rank:
            self._drop(_FITS_TOKENS)
        given = [key for key in EXAMPLE_KEYS if unspell(self._value(key)) is not None]
        if later := [key for key in given if self._rank(key) > rank]:
            self.notes.append(
                f"{self.key}.{later[0]} counts the batch in examples, and so replaces the config's "
                f"{TOKENS_KEY}={self._value(TOKENS_KEY)}. With tokens, model.tokens_per_pass sizes a device's batch."
            )
            self._drop(TOKENS_KEY)
            self._drop(_FITS_TOKENS)
            return
        for key in given:
            if self._rank(key) < rank and not (key == size and unspell(self._value(_FITS_TOKENS))):
                self._drop(key)
        if size in given and self._rank(size) == rank:
            is_own = unspell(self._value(size)) != get(self._defaults, size)
            is_spare = unspell(self._value(_FITS_TOKENS))
            source = self._source(size)
            if source is Source.TYPED or (source is Source.FILE and is_own and not is_spare):
                problem = f"cannot apply together with {self.key}.{TOKENS_KEY}"
                cure = f"Set only one. With tokens, {self.key}.model.tokens_per_pass sizes a device's batch"
                yield Fault(f"{self.key}.{size}", problem, cure)

    def _has_other_model(self) -> bool:
        """Returns whether a shipped config is used on a model that it was not written for."""
        sources = {
            self._source(key) for key in (_MODEL, _OWN_MODEL, "model.architecture") if self._value(key)
        }
        return sources != {Source.SHIPPED} and self._is_ours(_FITS_WIDTH)

    def drop_demo_limits(self) -> bool:
        """Drops the limits that a shipped config sets for its own data, and returns whether there were any."""
        limits = [key for key in DEMO_LIMITS if self._source(key) is Source.SHIPPED and self._value(key)]
        for key in limits:
            self._drop(key)
        return bool(limits)

    def _has_own_data(self) -> bool:
        """Returns whether the user has named the training data."""
        if self._value("model.data.mixture") and self._source("model.data.mixture") is not Source.SHIPPED:
            return True
        keys = ("model.data.train_dir", "model.data.fallback.path", "model.data.fallback")
        key = next((key for key in keys if isinstance(self._value(key), str)), None)
        if key is None or self._source(key) is Source.SHIPPED:
            return False
        return not str(self._value(key)).startswith(PREFIX)

    def _keep_latest(self, rule: Exclusive) -> Iterator[Fault]:
        given = [key for key in rule.keys if unspell(self._value(key)) not in rule.unset]
        if len(given) < 2 or len(given := list(filter(self._is_ours, given))) < 2:
            return
        latest = max(map(self._rank, given))
        winners = [key for key in given if self._rank(key) == latest]
        for key in given:
            if key not in winners and not (rule.keeps_first and key == rule.keys[0]):
                self._drop(key)
        source = self._source(winners[0])
        if source is Source.FILE:
            winners = [key for key in winners if unspell(self._value(key)) != get(self._defaults, key)]
        if len(winners) > 1 and source in rule.refused_in:
            others = " and ".join(f"{self.key}.{key}" for key in winners[1:])
            yield Fault(f"{self.key}.{winners[0]}", f"cannot apply together with {others}", "Set only one")

    def _drop_dependent(self, rule: Dependent) -> None:
        owner = next(filter(self._value, rule.owners), None)
        if owner is None:
            return
        rank = self._rank(owner)
        earlier = (self.layers.beneath(rank, f"{self.key}.{key}") for key in rule.owners)
        if next(filter(None, earlier), None) not in (None, self._value(owner)):
            for key in rule.keys:
                if self._rank(key) < rank:
                    self._drop(key)

    def _drop(self, key: str) -> None:
        if self._value(key) is not None and self._is_ours(key):
            pop(self.tree, f"{self.key}.{key}")

    def _is_ours(self, key: str) -> bool:
        """Returns whether our schema has the key. Another trainer's recipe keeps its keys of the same names."""
        return self._model is not None and bool(types_at(self._model, key.split(".")))

    @cached_property
    def _model(self) -> type[Settings] | None:
        return self.find_model()

    @property
    def _defaults(self) -> Tree:
        return defaults_of(self._model) if self._model else {}

    def _value(self, key: str) -> object:
        return get(self.tree, f"{self.key}.{key}")

    def _rank(self, key: str) -> int:
        return self.layers.rank(f"{self.key}.{key}")

    def _source(self, key: str) -> Source | None:
        return self.layers.source(f"{self.key}.{key}")


def saved_limits(section: str, tree: Tree, layers: Layers) -> Sequence[Fault]:
    """Refuses a saved step limit where the user brings new data, since it may have been only a demo's limit."""
    data = f"{section}.model.data"
    replaces_fallback = (
        layers.source(f"{data}.train_dir") is Source.TYPED
        and get(tree, f"{data}.train_dir")
        and get(tree, f"{data}.fallback")
        and not layers.beneath(layers.rank(f"{data}.train_dir"), f"{data}.train_dir")
    )
    keys = (f"{section}.trainer.max_steps", f"{section}.ppo.episodes") if replaces_fallback else ()
    cure = f"Type it again to keep it, or train on all of the data with {section}.trainer.max_epochs=1"
    return [
        Fault(key, "was saved with a run on other data", cure, value)
        for key in keys
        if layers.source(key) is Source.SAVED and (value := get(tree, key))
    ]
