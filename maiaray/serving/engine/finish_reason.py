"""Why a request left the engine."""

from enum import IntEnum


class FinishReason(IntEnum):
    COMPLETED, EMPTY, BEYOND_CONTEXT, BEYOND_KV, NO_REPLICA, ABORTED = range(6)


REJECTIONS = (
    None,
    "no tokens",
    "beyond the context",
    "beyond the KV capacity",
    "no replica left",
    "aborted",
)
"""As results name them, by the reason's number."""
