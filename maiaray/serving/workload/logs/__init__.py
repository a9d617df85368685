"""Request logs, in the formats that are published and as people save them."""

from maiaray.serving.workload.logs.reader import read_log

__all__ = ["read_log"]
