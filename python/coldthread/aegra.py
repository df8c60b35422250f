"""Wraps the saver of an Aegra server, which makes its own and has no setting for it."""

from functools import lru_cache, partial

from aegra_api.core.database import db_manager

from coldthread.saver import RehydratingSaver
from coldthread.serve import Serve


def wrap_saver(*, url: str | None = None, token: str | None = None, timeout: float = 60) -> None:
    """Call it once, at the top of the module that `http.app` names in aegra.json. Takes `RehydratingSaver`'s options.

    A lifespan would be too late: Aegra starts on its queued runs before it enters the application's.
    """
    Serve(url, token, timeout)  # Wrong options stop the server from starting, and not a user's first chat.
    bare = partial(type(db_manager).get_checkpointer, db_manager)
    wrap = lru_cache(maxsize=1)(partial(RehydratingSaver, url=url, token=token, timeout=timeout))
    vars(db_manager)["get_checkpointer"] = lambda: wrap(bare())
