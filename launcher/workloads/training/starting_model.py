"""Builds the model that training starts from: loaded or new, adapted, and spread over the ranks."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from launcher.agent import checkpoints
from launcher.agent.files import read_json
from launcher.settings.training import LOW_RANK_METHODS, ModelSettings
from launcher.settings.training_rules import check_experts, head_counts
from launcher.workloads import models, transformers_internals
from launcher.workloads.models import untuned
from launcher.workloads.models.provenance import Base
from launcher.workloads.models.structure import for_the_language_model, has_towers
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens import vocabulary
from launcher.workloads.training import adapters, new_tokens, starting_weights
from launcher.workloads.training.fresh_weights import FreshWeights
from launcher.workloads.training.model_checks import ModelChecks
from launcher.workloads.training.session import Session
from launcher.workloads.training.width import widest
from launcher.workloads.widths import EXACT, Widths
from validations.errors import refuse, suggest
from validations.parallelism import Layout, check_tensor_degree


@dataclass(frozen=True)
class StartingModel:
    session: Session
    source: str | None
    """This is a folder or a hub name, or None if the model is made from `architecture`."""
    config: Any
    revision: str | None = None
    """This is the commit of a hub model."""
    base: Base | None = None
    """The trained model's provenance names this base. A new model has none."""
    tokenizer: Any = None
    """It has the stage's template and special tokens. It is None for a new model whose settings name none."""
    new_tokens: frozenset[int] = frozenset()
    """The starting weights have never seen these."""

    @classmethod
    def find(cls, session: Session) -> "StartingModel":
        """Reads the model's config, and its weights only to verify or merge them. All ranks must call it."""
        settings: ModelSettings = session.run.settings.model
        source, revision, base = settings.hf_model_name_or_path or session.run.input("model"), None, None
        if source is not None:
            source, revision = starting_weights.locate(session, str(source))
        tokenizer, new = _tokenizer(session, source, revision)
        if source is None:
            config = new_config(settings)
        else:
            grown = tokenizer if new else None
            source, revision, base = starting_weights.prepare(session, source, revision, grown)
            hub = {"trust_remote_code": settings.trust_remote_code, "revision": revision}
            config = models.load_config(source, settings.config_overrides, **hub)
            if has_towers(config) and _began_without_towers(session, config):
                config.architectures = ["ForCausalLM"]
            if session.trains and not (settings.is_new or session.whole_checkpoint):
                session.disk_space.before_loading(source, revision, config)
        if settings.is_new and has_towers(config):
            session.world.print(
                "pre-training makes the language model alone, since text cannot train its towers"
            )
            config = _language_config(config)
        has_balancing_loss = settings.is_new and getattr(config, "router_aux_loss_coef", None)
        if has_balancing_loss and "output_router_logits" not in settings.known_config:
            config.output_router_logits = True
        if (degree := settings.tensor_model_parallel_degree) > 1:
            if not config.get_text_config().base_model_tp_plan:
                raise WorkloadError(
                    f"transformers cannot split a {config.model_type} model's layers. Use FSDP."
                )
            layout = Layout(1, session.world.size, tensor_degree=degree)
            refuse(
                check_tensor_degree(
                    "model.tensor_model_parallel_degree",
                    layout,
                    head_counts(config.get_text_config().to_dict()),
                )
            )
        if settings.expert_model_parallel_degree > 1:
            # Gemma 4's plan also splits dense layers, between ranks that here have different batches.
            if not (plan := config.get_text_config().base_model_ep_plan) or "colwise" in plan.values():
                raise WorkloadError(
                    f"transformers cannot divide a {config.model_type} model's experts. "
                    "Remove model.expert_model_parallel_degree."
                )
            refuse(check_experts(settings, Layout(1, session.world.size), config.get_text_config().to_dict()))
        if getattr(config, "rescale_every", 0):
            # RWKV would rescale its weights in place for each validation, and they would be saved so.
            config.rescale_every = 0
        return cls(session, source, config, revision, base, tokenizer, new)

    @property
    def settings(self) -> ModelSettings:
        settings: ModelSettings = self.session.run.settings.model
        return settings

    @property
    def kind(self) -> models.Kind:
        return models.Kind.of(self.config)

    @property
    def widths(self) -> Widths:
        """Returns the widths of a batch. Padding stays within the width that the memory was estimated for."""
        if self.settings.attn_implementation not in (None, "sdpa"):
            return EXACT
        limits = filter(None, [self.settings.max_context_width, widest(self.settings, self.config)])
        return Widths.on(self.session.world.device, min(limits, default=None))

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"trust_remote_code": self.settings.trust_remote_code, "revision": self.revision}

    @property
    def _drawn_weights(self) -> Path:
        return self.session.run.folder / ".initial-weights"

    def with_own_tokens(self, tokenizer: Any) -> Any:
        """Gives a tokenizer the stage's template and special tokens."""
        return _with_own_tokens(self.session, tokenizer)

    def build(self, tokenizer: Any, auto_class: Any = None, peft_task: str | None = None) -> Any:
        """Builds the model; all ranks must call it. `auto_class` and `peft_task` ask for another head."""
        settings, strategy = self.settings, self.session.strategy
        auto_class = auto_class or models.language_class(self.config)
        if auto_class is transformers.AutoModelForSequenceClassification:
            models.require_classifier(self.config)
        options = strategy.load_options()
        options |= adapters.quantisation(strategy)
        if settings.attn_implementation:
            options["attn_implementation"] = for_the_language_model(self.config, settings.attn_implementation)
        transformers.set_seed(settings.seed)
        load = (self._new_model if settings.is_new else self._stored_model)(tokenizer, auto_class, options)
        model = strategy.build(lambda: self._adapted(load(), tokenizer, peft_task))
        self.session.checks = ModelChecks(self.session.run, strategy, tokenizer, self.base, self.config.dtype)
        self.session.world.barrier()
        if self.session.world.is_writer:
            shutil.rmtree(self._drawn_weights, ignore_errors=True)
        return model

    def _adapted(self, model: Any, tokenizer: Any, peft_task: str | None) -> Any:
        settings, base = self.settings, str(self.source)
        running = transformers_internals.attention_implementation(model)
        # Without the flash-attn package, transformers takes the same kernel from the hub.
        is_stand_in = (
            str(settings.attn_implementation).startswith("flash_attention") and "flash-attn" in running
        )
        if settings.attn_implementation not in (None, running) and not is_stand_in:
            raise WorkloadError(
                f"{settings.attn_implementation} was asked for, but attention runs as {running}"
            )
        if settings.activation_checkpointing is True and not model.supports_gradient_checkpointing:
            raise WorkloadError(
                f"{type(model).__name__} cannot do model.activation_checkpointing. Turn it off."
            )
        rows = self._rows_to_train(model, tokenizer)
        if (
            rows
            and settings.peft.peft_type
            and settings.strategy == "zero3"
            and not torch.cuda.is_available()
        ):
            raise WorkloadError(
                "under zero3, PEFT trains new tokens only on GPUs. Set model.strategy to fsdp or zero2."
            )
        new_tokens.name_stop_tokens(model, tokenizer)
        return adapters.attach(
            model,
            settings.peft,
            base,
            settings.tokenizer or base,
            peft_task,
            self.revision,
            rows,
            self.session.resume_from,
        )

    def _rows_to_train(self, model: Any, tokenizer: Any) -> list[int]:
        """Returns the tokens whose embeddings the adapter trains. A resumed run keeps those that it began with."""
        method, checkpoint = self.settings.peft.peft_type, self.session.resume_from
        if method in LOW_RANK_METHODS and checkpoint:
            return adapters.trained_rows(checkpoint)
        if method in LOW_RANK_METHODS:
            return new_tokens.untrained_tokens(model, tokenizer, self.new_tokens)
        if method and self.new_tokens:
            raise WorkloadError(
                f"{method} cannot train the embeddings of new special tokens. Use lora or full tuning, or remove "
                "model.data.chat_template and model.data.special_tokens."
            )
        return []

    def _stored_model(self, tokenizer: Any, auto_class: Any, options: dict[str, Any]) -> Callable[[], Any]:
        if len(tokenizer) > (size := self.config.get_text_config().vocab_size):
            raise WorkloadError(f"the tokenizer has {len(tokenizer)} tokens, but the model only {size}")
        if checkpoint := self.session.whole_checkpoint:
            fresh = FreshWeights(auto_class, self.config, self.settings.trust_remote_code, options)
            session, folder = self.session, self.session.run.folder
            session.world.on_writers(lambda: untuned.hold(checkpoint, folder))

            def blank() -> Any:
                model = fresh.blank(checkpoint, whole=not session.strategy.shards_weights)
                if session.world.is_writer:
                    untuned.attach(model, untuned.Untuned.kept_in(folder))
                return model

            return blank
        options |= {**self.hub_options, "new_head": auto_class is not models.language_class(self.config)}
        if options["new_head"] and models.is_classifier(self.config):
            options["ignore_mismatched_sizes"] = True  # The stored head may be for other labels.
        return partial(models.load_weights, str(self.source), self.config, auto_class, **options)

    def _new_model(self, tokenizer: Any, auto_class: Any, options: dict[str, Any]) -> Callable[[], Any]:
        config, trust = self.config, self.settings.trust_remote_code
        if self.source is None or len(tokenizer) > config.vocab_size:
            config.vocab_size = len(tokenizer)
            if hasattr(config, "vocab_size_per_layer_input"):
                config.vocab_size_per_layer_input = len(tokenizer)
            for name in ("bos_token_id", "eos_token_id"):
                setattr(config, name, getattr(tokenizer, name))
            # The embedding of the config's pad token is never trained.
            is_spare = tokenizer.pad_token_id != tokenizer.eos_token_id or self.kind is not models.Kind.CAUSAL
            config.pad_token_id = tokenizer.pad_token_id if is_spare else None
            if config.is_encoder_decoder:
                config.decoder_start_token_id = tokenizer.pad_token_id
        fresh, is_sharded = (
            FreshWeights(auto_class, config, trust, options),
            self.session.strategy.shards_weights,
        )
        if self.settings.strategy != "zero3":
            return partial(fresh.drawn, whole=not is_sharded)
        folder = self._drawn_weights
        self.session.world.on_writers(lambda: fresh.write(folder))
        return partial(models.load_weights, folder, config, auto_class, trust_remote_code=trust, **options)


def _tokenizer(session: Session, source: str | None, revision: str | None) -> tuple[Any, frozenset[int]]:
    """Loads the stage's tokenizer. Also returns its added tokens that the model's own tokenizer lacks."""
    settings: ModelSettings = session.run.settings.model
    trust, own = settings.trust_remote_code, None
    if source is not None:
        with suppress(*((WorkloadError,) if settings.tokenizer else ())):
            own = models.load_tokenizer(source, trust_remote_code=trust, revision=revision)
    known = len(own) if own else None
    tokenizer = (
        models.load_tokenizer(settings.tokenizer, trust_remote_code=trust) if settings.tokenizer else own
    )
    if tokenizer is None:
        return None, frozenset()
    known = known or len(tokenizer)
    _with_own_tokens(session, tokenizer)
    new, added = frozenset(range(known, len(tokenizer))), set(tokenizer.get_added_vocab().values())
    # A tokenizer with further ordinary tokens is another model's, and is refused.
    return tokenizer, new if new <= added and not settings.is_new else frozenset()


def _with_own_tokens(session: Session, tokenizer: Any) -> Any:
    settings: ModelSettings = session.run.settings.model
    checkpoint = _newest_checkpoint(session)
    if checkpoint and (checkpoint / "tokenizer_config.json").exists():
        vocabulary.adopt_checkpoint(tokenizer, checkpoint, trust_remote_code=settings.trust_remote_code)
    else:
        vocabulary.adopt_settings(tokenizer, settings.data)
    return tokenizer


def _began_without_towers(session: Session, config: Any) -> bool:
    """Returns whether the stage's checkpoints hold the language model alone, whose layers have other names."""
    checkpoint = _newest_checkpoint(session)
    saved = read_json(checkpoint / "config.json") if checkpoint else {}
    return bool(saved.get("model_type") == config.text_config.model_type)


def _newest_checkpoint(session: Session) -> Path | None:
    """A process that does not train resumes nothing, but must follow the ones that do."""
    return session.resume_from or next(reversed(checkpoints.complete(session.run.checkpoint_dir)), None)


def _language_config(config: Any) -> Any:
    text = config.text_config
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", text.tie_word_embeddings)
    return text


def new_config(settings: ModelSettings) -> Any:
    fields = {name: value for name, value in settings.architecture.items() if name != "name_or_path"}
    kind = fields.pop("model_type", None)
    if kind not in transformers.CONFIG_MAPPING:
        known = suggest(str(kind), transformers.CONFIG_MAPPING.keys())
        raise WorkloadError(f"model.architecture.model_type: transformers has no {kind!r}. {known}")
    try:
        overrides = models.placed(
            transformers.AutoConfig.for_model(kind, **fields), settings.config_overrides
        )
        if inner := overrides.pop("text_config", None):
            fields["text_config"] = fields.get("text_config", {}) | inner
        return transformers.AutoConfig.for_model(kind, **(fields | overrides))
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise WorkloadError(f"model.architecture is not a valid {kind} config: {error}") from error
