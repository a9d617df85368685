"""The commands that serve requests."""

from typing import Annotated, Any

from typer import Argument, Option

from maiaray.cli.options import (
    CODE_FLAGS,
    MODEL_FLAGS,
    RANDOM_WEIGHTS,
    UNCERTAINTY_FLAGS,
    Flags,
    JsonOption,
    emulating,
    flag,
    switch,
)
from maiaray.cli.output import show_result

_Model = Annotated[str, Argument(help="A preset, a config.json, a folder or a hub name.")]
_RANGE = "N|LOW:HIGH"

_SHARED_FLAGS: Flags = {
    "requests": flag(str | None, None, "A request log.", "FILE"),
    "columns": flag(
        str | None, None, "What its columns are.", "time=NAME[:UNIT],input=NAME,output=NAME"
    ),
    "limit": flag(int | None, None, "Take only the log's first requests.", "N"),
    "count": flag(int | None, None, "Make up this many requests, or sessions, instead.", "N"),
    "input_tokens": flag(str | None, None, "Of a request that is made up.", _RANGE),
    "output_tokens": flag(str | None, None, "Of its answer.", _RANGE),
    "prefix_tokens": flag(int | None, None, "How many of its input all requests share.", "N"),
    "turns": flag(str | None, None, "Make each an agent's session of so many turns.", _RANGE),
    "turn_tokens": flag(str | None, None, "What a later turn adds to the context.", _RANGE),
    "pause": flag(str | None, None, "Between an answer and the next turn.", "TIME|LOW:HIGH"),
    "burstiness": flag(float | None, None, "Draw the gaps: 0 is even, 1 Poisson, more bursty."),
    "ttft": flag(str | None, None, "The target for the time to the first token.", "TIME"),
    "tpot": flag(str | None, None, "The target for the time per later token.", "TIME"),
    "kv_tokens": flag(int | None, None, "Limit each replica's KV cache; by default all free HBM."),
    "prefix_cache": flag(bool, True, "Keep prompts' and turns' KV for later requests."),
    "spill": flag(bool, True, "Move what the prefix cache evicts to the host."),
    "speculate": flag(int, 0, "Guessed tokens that a decode checks.", "K"),
    "acceptance": flag(float | None, None, "The chance that a guess is right."),
    "draft": flag(str | None, None, "The model that guesses; by default that is free.", "MODEL"),
    "scheduler": flag(str, "arrival", "Who is admitted first.", "arrival|shortest|FILE"),
    "router": flag(str, "cache", "Which replica a request goes to.", "cache|load|turn|FILE"),
    "routing": flag(str, "uniform", "Which experts the tokens go to.", "uniform|skewed[:S]|RUN"),
    "cache": flag(str | None, None, "Where costs are kept; by default ~/.cache/maiaray.", "DIR"),
    "chip_price": flag(float | None, None, "Of a chip, with its share of all else."),
    "lifetime_years": flag(float, 5, "Over which that price is spread."),
    "power_price": flag(float | None, None, "Of a kWh."),
    "grid_co2e": flag(float | None, None, "Grams of CO2e for a kWh."),
    "overhead_watts": flag(float, 0, "What hosts and switches draw, for each chip."),
    "pue": flag(float, 1, "The site's power over that of its computers."),
}
_SERVE_FLAGS: Flags = {
    "rate": flag(float | None, None, "Requests, or sessions, a second."),
    "rate_scale": flag(float | None, None, "Replay the log so many times as fast."),
    "concurrency": flag(int | None, None, "Keep this many requests, or sessions, under way."),
    "repeat_to": flag(int | None, None, "Repeat the log until so many have arrived.", "N"),
    "warm_up": flag(int, 0, "Measure only from this arrival to the last.", "N"),
    "max_batch": flag(int, 256, "The most requests that a replica runs at once."),
    "chunk_tokens": flag(int, 2048, "The most tokens in a step that prefills."),
    "values": switch("--values", "Run every step on the chips, with a checkpoint."),
    **RANDOM_WEIGHTS,
    **{name: each for name, each in MODEL_FLAGS.items() if name != "pin"},
}
_PLAN_FLAGS: Flags = {
    "chips": flag(int | None, None, "The most chips."),
    "power": flag(str | None, None, "The most power, such as 40kW.", "WATTS"),
    "percentile": flag(float, 90, "At which the targets must hold."),
    "tightenings": flag(int, 4, "Shorter times per token to search for, for the front."),
    "formats": flag(str | None, None, "To try; by default own,fp8.", "own,bf16,fp8,mxfp4,..."),
    "pools": flag(str, "1,2", "Try one pool, two, or both."),
    "max_batch": flag(str, "64,256", "Batch limits to try."),
    "chunk_tokens": flag(str, "512,2048", "Sizes of a step that prefills to try."),
    **{name: MODEL_FLAGS[name] for name in ("weights", "activations", "kv", "page_tokens")},
    **CODE_FLAGS,
}


@emulating(_SHARED_FLAGS | _SERVE_FLAGS | UNCERTAINTY_FLAGS)
def serve(model: _Model, *, shared: dict[str, Any], as_json: JsonOption = False) -> None:
    """Replay requests against a deployment: latency, throughput, energy and cost."""
    from maiaray.api import serve

    show_result(serve.serve(model, **shared), as_json)


@emulating(_PLAN_FLAGS | _SHARED_FLAGS, without=("detail",))
def plan(
    model: _Model,
    layouts: Annotated[
        list[str] | None,
        Option("--layout", metavar="tp=4,pp=2", help="A replica's layout to try. Repeatable."),
    ] = None,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Find the deployment that serves the most requests under a target."""
    from maiaray.api import plan

    show_result(plan.plan(model, layouts=layouts or (), **shared), as_json)
