"""Makes the plan of a loader with ``pooled=True``, on all ranks together."""

import functools
from typing import TYPE_CHECKING

from featstore.distributed import groups, pooling
from featstore.loading.cards import Card, Cards
from featstore.tensor import cache
from featstore.tensor.table import Table

if TYPE_CHECKING:
    from featstore.loading.fetcher import Fetcher

_ACTION = "pooled=True"


def card_of(fetcher: "Fetcher") -> Card | None:
    """As `Fetcher.card`. If the fetcher is pooled this is collective, and its caches are pools."""
    if not fetcher.pooled or groups.is_alone(_ACTION):
        return fetcher.card()
    store, device = fetcher.store, fetcher.device()
    card, keys = Cards.of(store).card(device), [read.key for read in fetcher.reads]
    with groups.together(_ACTION):
        settled = card.has_pools(keys) and fetcher.is_served()
    everyone = groups.from_all((keys, settled))
    if any(theirs != keys for theirs, _ in everyone):
        raise ValueError(f"{_ACTION} needs all ranks to iterate loaders of the same tables")
    if all(settled for _, settled in everyone):
        return fetcher.card()
    with groups.together(_ACTION):  # a share is free only when all have let go of it
        card.release()
    with groups.together(_ACTION):
        planned = fetcher.card()
    card.pooled = [key for key in dict.fromkeys([*card.pooled, *keys]) if key in store]
    for table in (store[key]._table for key in card.pooled):
        pooling.join(table, functools.partial(_request, card, table), device)
    card.joined = True
    return planned


def _request(card: Card, table: Table) -> cache.Request:
    return card.plan.caches.get(table) or cache.Request(0, None)
