"""The shipped families, by their `model_type`."""

from maiaray.models.families import deepseek, gemma4, gpt_oss, granite, llama, mistral, qwen

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "mixtral": mistral.MIXTRAL,
    "qwen3_moe": qwen.QWEN3_MOE,
    "granitemoe": granite.GRANITE_MOE,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "gpt_oss": gpt_oss.GPT_OSS,
    "gemma4_text": gemma4.GEMMA4_TEXT,
    "gemma4": gemma4.GEMMA4,
}
