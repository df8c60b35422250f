"""The labels that come with a run."""

import re
from collections.abc import Iterable, Mapping
from enum import Enum

from langchain_core.runnables import RunnableConfig

_RUNTIME = "__pregel_runtime"
_HALF_PAIR = re.compile("[\ud800-\udfff]")


def labels_of_run(config: RunnableConfig, keys: Iterable[str]) -> list[tuple[str, str]]:
    """The run's values for these keys, as text. Nothing else of a run, such as a credential, leaves the process."""
    configurable = config.get("configurable") or {}
    sources = (configurable, config.get("metadata"), getattr(configurable.get(_RUNTIME), "context", None))
    labels: list[tuple[str, str]] = []
    for key in keys:
        for source in sources:
            value = source.get(key) if isinstance(source, Mapping) else getattr(source, key, None)
            if value is not None and (text := _text_of(value)) and (key, text) not in labels:
                labels.append((key, text))
    return labels


def _text_of(value: object) -> str | None:
    """As Postgres words the same value in a checkpoint's metadata."""
    if isinstance(value, Enum):
        return _text_of(value.value)
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, (str, int, float)) and not _is_id(value):
        return None
    return _HALF_PAIR.sub("\ufffd", str(value)).replace("\0", "").strip()


def _is_id(value: object) -> bool:
    """An object counts if it has a text of its own, as a UUID does. A pydantic model's text lists all its fields."""
    kind = type(value)
    if value is None or isinstance(value, (bytes, bytearray)) or hasattr(kind, "model_fields"):
        return False
    return kind.__str__ is not object.__str__
