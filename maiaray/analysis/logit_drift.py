"""How far one run's logits lie from another's."""

from dataclasses import dataclass

import numpy as np

from maiaray.numerics.formats import Array


@dataclass(frozen=True)
class LogitDrift:
    mean: float
    max: float
    """Of the absolute differences, over all steps and the whole vocabulary."""
    kl_divergence: float
    """From the reference's distribution, in nats; the mean over the steps."""
    same_best: float
    """The share of the steps in which both have the same best token."""


def logit_drift(logits: Array, reference: Array) -> LogitDrift:
    """Each is (steps, vocabulary)."""
    gaps = np.abs(logits - reference)
    ours, theirs = (
        each - np.logaddexp.reduce(each, 1, np.float64, keepdims=True)
        for each in (logits, reference)
    )
    return LogitDrift(
        float(gaps.mean()),
        float(gaps.max()),
        float((np.exp(theirs) * (theirs - ours)).sum(1).mean()),
        float((logits.argmax(1) == reference.argmax(1)).mean()),
    )
