"""Holds all that we use of Hydra's private parts, so that a new release of Hydra can break only this module.

Hydra's public `compose` imports every installed plug-in and builds the `hydra` node, which would take most of a dry
run's time. It also does not say which file set a key. Its public parser of overrides forgets how a value was spelled.
"""

from collections.abc import Callable, Sequence
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.structured_config_source import StructuredConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import create_functions
from hydra.core.override_parser.overrides_visitor import HydraErrorListener, HydraOverrideVisitor
from hydra.core.override_parser.types import QuotedString
from hydra.grammar.gen.OverrideLexer import CommonTokenStream, InputStream, OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode

from launcher.config.scalars import read_scalar


def read_header(text: str) -> dict[str, str | None]:
    """Returns the directives in the comments at the top of a config file, such as `# @package`."""
    return ConfigSource._get_header_dict(text)


class Loader(ConfigLoaderImpl):
    """Composes configs from `sources` and the ConfigStore.

    `on_load` gets each config before it is merged, its name, and whether it is the primary one. It may change it.
    """

    def __init__(
        self, sources: Sequence[ConfigSource], on_load: Callable[[ConfigResult, str, bool], None]
    ) -> None:
        search_path = ConfigSearchPathImpl()
        for source in sources:
            SourcesRegistry.instance().register(type(source))
            search_path.append(source.provider, source.full_path())
        SourcesRegistry.instance().register(StructuredConfigSource)
        search_path.append("schema", "structured://")
        super().__init__(search_path)
        self._on_load = on_load

    def _load_single_config(self, default: ResultDefault, repo: Any) -> ConfigResult:
        loaded = super()._load_single_config(default, repo)
        self._on_load(loaded, default.config_path or "", default.primary)
        return loaded

    def compose(self, primary: str, selections: list[str]) -> tuple[Any, dict[str, str | None]]:
        """Returns the merged config and the choice for each group. These are Hydra's steps, less its `hydra` node."""
        parsed, repository = self._parse_overrides_and_create_caching_repo(None, selections)
        self.validate_sweep_overrides_legal(parsed, RunMode.RUN, from_shell=True)
        found = create_defaults_list(repository, primary, parsed, prepend_hydra=False, skip_missing=False)
        config = self._compose_config_from_defaults_list(found.defaults, repository)
        self._apply_overrides_to_config(found.config_overrides, config)
        return config, dict(found.overrides.known_choices)


class _SpellingVisitor(HydraOverrideVisitor):
    def visitPrimitive(self, ctx: Any) -> Any:
        value = super().visitPrimitive(ctx)
        around = ctx.parentCtx.parentCtx
        in_function = isinstance(around, OverrideParser.FunctionContext)
        is_argument = in_function and not around.getText().startswith("choice(")
        if is_argument or isinstance(value, str | QuotedString | None):
            return value
        return read_scalar(ctx.getText().strip())

    def visitDictKey(self, ctx: Any) -> Any:
        key = super().visitDictKey(ctx)
        return key if isinstance(key, str) else ctx.getText().strip()


def parse_keeping_spellings(text: str) -> Any:
    """Parses the value of an override by Hydra's grammar, except that `1.10` and `007` keep their spelling."""
    lexer = OverrideLexer(InputStream(f"key={text}"))
    parser = OverrideParser(CommonTokenStream(lexer))
    for recogniser in (lexer, parser):
        recogniser.removeErrorListeners()
        recogniser.addErrorListener(HydraErrorListener())
    return _SpellingVisitor(create_functions()).visitValue(parser.override().value())
