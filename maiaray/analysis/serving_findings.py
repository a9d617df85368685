"""The finding of `serve` or `plan`, and what to do about it."""

from typing import Any

from maiaray.systems.units import format_seconds

_FULL, _MOST = 0.9, 0.5


def serving_sentence(result: dict[str, Any]) -> tuple[str, str]:
    if not result["completed"]:
        reasons = ", ".join(result["rejections"])
        return f"All {result['rejected']:,} requests were rejected.", reasons
    first_s, queue_s = result["ttft_s"]["mean"], result["queue_s"]["mean"]
    transfer_s = (result["kv_transfer_s"] or {"mean": 0})["mean"]
    figures = f"{format_seconds(result['ttft_s']['p90'])} to the first token"
    if result["tpot_s"]:
        figures += f" and {format_seconds(result['tpot_s']['p90'])} for each later one"
    figures += " at the 90th percentile"
    last, first = result["pools"][-1], result["pools"][0]
    if last["peak_kv_occupancy"] >= _FULL and (last["mean_waiting"] >= 1 or result["preemptions"]):
        whose = "decode pool's " * (last is not first)
        advice = "Narrow --kv or --weights, or add chips."
        return f"The {whose}KV cache is full, so requests wait: {figures}.", advice
    if last is not first and last["mean_waiting"] >= max(first["mean_waiting"], 1):
        advice = "Raise --max-batch, or give it more chips."
        return f"The decode pool pushes back: {figures}.", advice
    if queue_s >= _MOST * first_s:
        advice = "Add replicas, raise --max-batch if that is full, or lower the rate."
        where = " to prefill" * (last is not first)
        share = queue_s / first_s
        return f"Requests queue{where} for {share:.0%} of their wait: {figures}.", advice
    if transfer_s >= _MOST * first_s:
        advice = "Place the pools closer, or narrow --kv."
        return f"KV transfers take {transfer_s / first_s:.0%} of the wait: {figures}.", advice
    advice = "Only quicker steps would shorten these: a higher --tp, or narrower formats."
    return f"The deployment keeps up, with {figures}.", advice


def plan_sentence(result: dict[str, Any]) -> tuple[str, str]:
    if best := result["best"]:
        rate = f"{best['rate']:g} {result['rate_counts']} a second"
        return f"The targets hold up to {rate}, with {best['deployment']}.", " ".join(
            result["caveats"]
        )
    nearest = result["nearest"]
    first, later = format_seconds(nearest["ttft_s"]), format_seconds(nearest["tpot_s"])
    figures = f"{first} to the first token and {later} for each later one"
    return f"Nothing holds the targets: the nearest takes {figures}.", nearest["deployment"]
