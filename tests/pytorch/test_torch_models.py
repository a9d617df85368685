"""Small random transformers models, unmodified, against PyTorch."""

import copy

import pytest
import torch
import transformers as hf

import maiaray
from tests.helpers.pytorch import SMALL, error, in_bf16, labels

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TEXT = SIZES | {"vocab_size": 128, "num_attention_heads": 8, "initializer_range": 0.1}
DECODER = TEXT | {"num_key_value_heads": 4, "pad_token_id": 0}
PLAN = {
    "model.layers.*.self_attn.[qkv]_proj": "colwise",
    "model.layers.*.self_attn.o_proj": "rowwise",
    "model.layers.*.mlp.[gu]*_proj": "colwise",
    "model.layers.*.mlp.down_proj": "rowwise",
    "lm_head": "colwise_gather_output",
}


def llama(**changes):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | changes)).eval()


def gpt2():
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=128, **sizes))


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 2], "num_labels": 50}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(**sizes))
    model(torch.randn(4, 3, 32, 32))  # Gives the batch norms statistics.
    return model


def vit():
    sizes = SIZES | {"num_attention_heads": 4, "image_size": 32, "patch_size": 8, "num_labels": 50}
    return hf.ViTForImageClassification(hf.ViTConfig(**sizes))


def tokens():
    return {"input_ids": torch.randint(128, (2, 9))}


def padded():
    return tokens() | {"attention_mask": (torch.arange(9) >= torch.tensor([[0], [3]])).long()}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


MODELS = {
    "llama": (llama, tokens),
    "llama, padded": (llama, padded),
    "llama, eager attention": (lambda: llama(attn_implementation="eager"), padded),
    "mistral, a window": (
        lambda: hf.MistralForCausalLM(hf.MistralConfig(**DECODER, sliding_window=4)),
        tokens,
    ),
    "gpt2": (gpt2, padded),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), padded),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(vocab_size=128, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4)
        ),
        lambda: padded() | {"decoder_input_ids": torch.randint(128, (2, 3))},
    ),
    "vit": (vit, image),
    "swin": (
        lambda: hf.SwinForImageClassification(
            hf.SwinConfig(
                image_size=32, embed_dim=16, depths=[2], num_heads=[2], window_size=4, num_labels=50
            )
        ),
        image,
    ),
    "resnet": (resnet, image),
    "convnext": (
        lambda: hf.ConvNextForImageClassification(
            hf.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1], num_labels=50)
        ),
        image,
    ),
}


@torch.no_grad()
def compare(model, inputs, **options):
    """Our error against FP32 is at most twice that of PyTorch's own BF16 run."""
    exact = model.eval()(**inputs).logits
    narrow, inputs = copy.deepcopy(model).bfloat16(), in_bf16(inputs)
    options = {"system": SMALL, "checks": True} | options
    compiled = maiaray.torch.compile(narrow, inputs, **options)
    ours, theirs = compiled(**inputs), narrow(**inputs)
    assert not compiled.last_run.findings
    assert type(ours) is type(theirs)
    assert ours.keys() == theirs.keys()
    assert ours.logits.dtype == torch.bfloat16
    assert error(ours.logits, exact) <= 2 * error(theirs.logits, exact)
    return compiled


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_as_exact_as_pytorchs_bf16(name):
    make, inputs = MODELS[name]
    compare(make(), inputs())


@pytest.mark.parametrize(("make", "inputs"), [(llama, tokens), (resnet, image)])
def test_a_model_is_as_exact_unfused_on_a_whole_chip(make, inputs):
    compare(make(), inputs(), fuse=False, system="maia200", checks=False)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_whole_heads_stay_on_their_chips(attention):
    model = llama(attn_implementation=attention, attention_bias=True)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight)
    compiled = compare(model, padded(), chips=4, plan=PLAN)
    assert {each for each in labels(compiled) if "/all_" in each} == {
        "lm_head/all_gather",
        *(
            f"model.layers.{layer}.{name}/all_reduce"
            for layer in range(2)
            for name in ("self_attn.o_proj", "mlp.down_proj")
        ),
    }


def test_heads_that_do_not_divide_are_gathered():
    model = llama(hidden_size=96, num_attention_heads=6, num_key_value_heads=3)
    compiled = compare(model, tokens(), chips=4, plan=PLAN)
    assert "model.layers.0.self_attn/all_gather" in labels(compiled)


def test_a_plan_also_splits_gpt2s_transposed_layers():
    plan = {"transformer.h.*.*.c_[af]*": "colwise", "transformer.h.*.*.c_proj": "rowwise"}
    assert compare(gpt2(), tokens(), chips=2, plan=plan).last_run.network_bytes


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@torch.no_grad()
def test_decoding_goes_on_from_the_cache_that_the_chips_filled(kind):
    model, text = llama(num_hidden_layers=1), torch.randint(128, (1, 7))
    expected = model(text).logits
    cache = hf.DynamicCache() if kind == "dynamic" else hf.StaticCache(model.config, 8)
    if kind == "static":
        cache.early_initialization(1, 4, 8, torch.float32, torch.device("cpu"))
    first = {"input_ids": text[:, :5], "cache": cache}
    compiled = maiaray.torch.compile(model, first, system=SMALL, chips=2, plan=PLAN)
    assert cache.get_seq_length() == 0
    for span in (slice(0, 5), slice(5, 6), slice(6, 7)):
        result = compiled(input_ids=text[:, span], cache=cache)
        assert result.cache is cache
        assert cache.get_seq_length() == span.stop
        assert error(result.logits, expected[:, span]) < 0.02


@pytest.mark.parametrize(("make", "inputs"), [(llama, tokens), (gpt2, padded), (resnet, image)])
def test_a_model_on_the_meta_device_takes_the_same_time(make, inputs):
    model, inputs = make().eval(), inputs()
    real = maiaray.torch.compile(model, inputs, system=SMALL)
    hollow = copy.deepcopy(model).to("meta")
    with torch.device("meta"):
        meta = maiaray.torch.compile(hollow, inputs, system=SMALL)
    with_values, without = real(**inputs).logits, meta(**inputs).logits
    assert without.is_meta
    assert without.shape == with_values.shape
    assert meta.last_run.digest == real.last_run.digest


@torch.no_grad()
def test_the_back_end_runs_a_model_under_its_own_names():
    model, inputs = llama(num_hidden_layers=1), tokens()
    backend = maiaray.torch.Backend(system=SMALL, chips=2, plan=PLAN)
    result = torch.compile(model, backend=backend, fullgraph=True)(**inputs)
    assert error(result.logits, model(**inputs).logits) < 0.02
    assert "model.layers.0.mlp.down_proj/all_reduce" in labels(backend)
    files = maiaray.open_run(backend.last_run).table("instructions", ["file"])["file"]
    assert any(file.endswith("modeling_llama.py") for file in files.unique().to_pylist())


def test_the_back_end_takes_floats_and_lengths_that_have_changed():
    def scaled(x, factor):
        return (x * factor).softmax(-1)

    traced = torch.compile(scaled, backend=maiaray.torch.Backend(system=SMALL), fullgraph=True)
    for length, factor in ((4, 0.5), (4, 2.0), (7, 3.0), (9, -1.0)):
        x = torch.randn(2, length)
        assert torch.allclose(traced(x, factor), scaled(x, factor), atol=1e-5)
