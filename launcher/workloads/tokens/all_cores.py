"""Tokenizes records on all of the job's cores. Tokens, their order, the account and errors are those of one core."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, fields
from functools import partial
from operator import attrgetter
from typing import Any, Generic, TypeVar

from launcher.workloads.cores import usable_cores
from launcher.workloads.data.account import Account, Entry, Loss
from launcher.workloads.forked import forked_map
from launcher.workloads.tokens.prompting import Prompting

T = TypeVar("T")

Tokenize = Callable[[Iterable[Entry], Account], Iterable[tuple[Entry, T]]]
"""Keeps, cuts or drops each entry in the account. What it yields for one entry must not depend on another."""

_MOST_RECORDS = 256
# A tokenizer's encodings take about a hundred times the text's memory.
_MOST_CHARACTERS = 1 << 17
_FIELDS_OF = attrgetter(*(each.name for each in fields(Entry)))


@dataclass
class _Batch:
    entries: list[Entry] = field(default_factory=list)
    dropped: list[Loss] = field(default_factory=list)
    """The reader dropped these records on its way through the batch."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Sends a worker plain tuples, since pickling would run Python code for each entry."""
        return _batch_of, (list(map(_FIELDS_OF, self.entries)),)


def _batch_of(entries: list[tuple[Any, ...]]) -> _Batch:
    return _Batch([Entry(*each) for each in entries])


@dataclass(frozen=True)
class _Outcome(Generic[T]):
    tokens: list[tuple[int, T]]
    """Each item comes with its entry's place in the batch."""
    kept: tuple[int, int]
    """Counts the records that are trained on, and those held out."""
    losses: list[Loss]
    formats: set[str]
    gave_system_prompt: bool


def on_all_cores(
    tokenize: Tokenize[T], entries: Iterable[Entry], account: Account, prompting: Prompting
) -> Iterator[tuple[Entry, T]]:
    """Yields what `tokenize(entries, account)` would, and notes in `prompting` the formats that it used."""
    errors: list[Exception] = []
    batches, work = _batches(iter(entries), account, errors), partial(_tokenize, tokenize, prompting)
    with closing(forked_map(work, batches, usable_cores())) as outcomes:
        for batch, outcome in outcomes:
            account.add_outcomes(*outcome.kept, [*batch.dropped, *outcome.losses])
            prompting.used |= outcome.formats
            prompting.gave_system_prompt |= outcome.gave_system_prompt
            yield from ((batch.entries[place], tokens) for place, tokens in outcome.tokens)
    if errors:
        raise errors[0]


def _batches(entries: Iterator[Entry], account: Account, errors: list[Exception]) -> Iterator[_Batch]:
    """Holds back the reader's losses and its error, since how far it reads ahead depends on the cores."""
    is_over = False
    while not is_over:
        batch, characters = _Batch(), 0
        with account.holding_back(batch.dropped):
            try:
                while len(batch.entries) < _MOST_RECORDS and characters < _MOST_CHARACTERS:
                    batch.entries.append(entry := next(entries))
                    characters += len(repr(entry.record))
            except StopIteration:
                is_over = True
            except Exception as error:  # It is raised once the records before it have been tokenized.
                errors.append(error)
                is_over = True
        yield batch


def _tokenize(tokenize: Tokenize[T], prompting: Prompting, batch: _Batch) -> _Outcome[T]:
    account, losses = Account(), list[Loss]()
    places = {id(entry): place for place, entry in enumerate(batch.entries)}
    with account.holding_back(losses):
        tokens = [(places[id(entry)], own) for entry, own in tokenize(batch.entries, account)]
    kept = account.trained, account.held_out
    return _Outcome(tokens, kept, losses, set(prompting.used), prompting.gave_system_prompt)
