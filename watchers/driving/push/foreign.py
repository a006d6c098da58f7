"""The workers that a router has from elsewhere."""

from functools import partial

from rollbook.discovery._support.tasks import gather
from rollbook.discovery.errors import InvalidInput

from ..notices import Notices
from .api import UNKNOWN_MODEL, RouterApi, RouterWorker
from .wanted import Wanted


class ForeignWorkers:
    """Both routers send a request to any of their workers, whatever model it names, so these must serve ours.

    A worker's model is taken from its card, or else from the router, or else it is asked once.
    """

    def __init__(self, api: RouterApi, notices: Notices) -> None:
        self._api, self._notices = api, notices
        self._models: dict[str, set[str]] = {}

    async def check(self, wanted: Wanted, foreign: dict[str, RouterWorker]) -> None:
        """Raises if one serves another model."""
        if not wanted.workers:
            return
        self._models = {url: names for url, names in self._models.items() if url in foreign}
        new = foreign.keys() - self._models.keys() - wanted.models.keys()
        await gather(partial(self._learn, url, foreign[url]) for url in new)
        ours = {name for url in wanted.workers for name in wanted.models[url]} if foreign else set()
        theirs = {url: wanted.models.get(url) or self._models[url] for url in sorted(foreign)}
        unknown = (url for url, names in theirs.items() if not names)
        self._notices.tell("models", *(f"the router also has {url}, which doesn't tell its model" for url in unknown))
        for url, names in theirs.items():
            if names and names.isdisjoint(ours):
                model = next(iter(wanted.workers.values())).model_id
                raise InvalidInput(
                    f"the router would send one model's requests to another's workers: it has {url}, which serves"
                    f" {min(names)!r} and not {model!r}; run a router for each model"
                )

    async def _learn(self, url: str, listed: RouterWorker) -> None:
        is_known = listed.model_id != UNKNOWN_MODEL
        self._models[url] = {listed.model_id} if is_known else await self._api.models_at(url)
