"""The commands that run a model."""

from typing import Annotated, Any, cast

from typer import Argument, Option

from maiaray.cli.options import (
    MODEL_FLAGS,
    NETWORK_FLAGS,
    RANDOM_WEIGHTS,
    UNCERTAINTY_FLAGS,
    JsonOption,
    emulating,
    token_list,
)
from maiaray.cli.output import show_result


@emulating(RANDOM_WEIGHTS | MODEL_FLAGS | NETWORK_FLAGS)
def generate(
    model: Annotated[str, Argument(help="A Hugging Face name or a folder.")],
    prompt: Annotated[
        list[str] | None, Option(help="The text to continue, taken as it is. Repeatable.")
    ] = None,
    max_new_tokens: Annotated[int, Option(help="Stop after this many tokens.")] = 16,
    chat: Annotated[bool, Option("--chat", help="Apply the model's chat template.")] = False,
    prompt_tokens: Annotated[
        list[str] | None, Option(metavar="1,2,3", help="A prompt as token ids. Repeatable.")
    ] = None,
    force_tokens: Annotated[
        list[str] | None,
        Option(metavar="4,5,6", help="Feed these instead of the model's choices. One per prompt."),
    ] = None,
    top_logits: Annotated[int, Option(metavar="K", help="Report each step's K best logits.")] = 0,
    temperature: Annotated[float, Option(help="Above 0, tokens are sampled by --seed.")] = 0,
    top_k: Annotated[int | None, Option(help="Sample among this many; by default 50.")] = None,
    top_p: Annotated[float, Option(help="And among the fewest with this much probability.")] = 1,
    chunk_tokens: Annotated[int, Option(help="The most that a group prefills in a step.")] = 8192,
    compare_bf16: Annotated[
        bool, Option("--compare-bf16", help="Report how far narrow formats move the logits.")
    ] = False,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Generate text with a real checkpoint in the emulated chips."""
    from maiaray.api import generate

    result = generate.generate(
        model,
        prompt,
        max_new_tokens=max_new_tokens,
        chat=chat,
        prompt_tokens=[token_list("--prompt-tokens", each) for each in prompt_tokens or ()] or None,
        force_tokens=[token_list("--force-tokens", each) for each in force_tokens or ()],
        top_logits=top_logits,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        chunk_tokens=chunk_tokens,
        compare_bf16=compare_bf16,
        **shared,
    )
    show_result(result, as_json)


@emulating(MODEL_FLAGS | NETWORK_FLAGS | UNCERTAINTY_FLAGS)
def estimate(
    model: Annotated[str, Argument(help="A preset, a config.json, a folder or a hub name.")],
    phase: Annotated[str, Option(metavar="prefill|decode", help="The step to time.")] = "decode",
    batch: Annotated[int, Option(help="Sequences in the step, on all chips together.")] = 1,
    context: Annotated[
        int | None,
        Option(help="Tokens in each sequence, the step's included; by default at most 1024."),
    ] = None,
    routing: Annotated[
        str, Option(metavar="uniform|skewed[:S]|RUN", help="Which experts the tokens go to.")
    ] = "uniform",
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Time one step of a model from its config alone."""
    from maiaray.api import estimate

    result = estimate.estimate(
        model, phase=cast(Any, phase), batch=batch, context=context, routing=routing, **shared
    )
    show_result(result, as_json)
