"""Each published template gets its own call format and reasoning markers."""

import pytest

from tests.chat.corpus import source_of, whole_corpus
from tests.chat.speakers import Speaker, check_calls, check_reasoning

THINK = "</think>"
# Each template has its format, and the closer of its reasoning if it has any.
EXPECTED = {
    "Apertus-8B-Instruct": ("apertus", "<|inner_suffix|>"),
    "Apriel-1.6-15b-Thinker-fixed": ("json-list", "[BEGIN FINAL RESPONSE]"),
    "Bielik-11B-v3.0-Instruct": ("hermes", THINK),
    "ByteDance-Seed-OSS": ("seed-xml", "</seed:think>"),
    "Cohere2MoE": ("cohere", "<|END_THINKING|>"),
    "CohereForAI-c4ai-command-r-plus-tool_use": ("command-r", None),
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": ("cohere", "<|END_THINKING|>"),
    "GLM-4.6": ("glm", THINK),
    "GLM-4.7-Flash": ("glm", THINK),
    "GigaChat3-10B-A1.8B": ("gigachat", None),
    "GigaChat3.1-10B-A1.8B": ("gigachat", None),
    "HuggingFaceTB-SmolLM3-3B": ("generic", THINK),
    "Kimi-K2-Instruct": ("kimi-k2", None),
    "Kimi-K2-Thinking": ("kimi-k2", THINK),
    "Kimi-K3": ("kimi-k3", "<|close|>think<|sep|>"),
    "LFM2-8B-A1B": ("lfm2", None),
    "LFM2.5-8B-A1B": ("lfm2", THINK),
    "LFM2.5-Instruct": ("lfm2", THINK),
    "MiMo-VL": ("hermes", None),
    "MiniMax-M1": ("json", None),
    "MiniMax-M2": ("minimax-m2", THINK),
    "MiniMax-M3": ("minimax-m3", "</mm:think>"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral-args", None),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("qwen-xml", THINK),
    "NVIDIA-Nemotron-Nano-v2": ("json-list", THINK),
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": ("hermes", None),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", None),
    "Qwen-QwQ-32B": ("hermes", THINK),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None),
    "Qwen-Qwen3-0.6B": ("hermes", THINK),
    "Qwen3-Coder": ("qwen-xml", None),
    "Qwen3.5-4B": ("qwen-xml", THINK),
    "Reka-Edge": ("hermes", THINK),
    "Spark2.5": ("glm", THINK),
    "StepFun3.5-Flash": ("qwen-xml", THINK),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("deepseek-r1", THINK),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek-r1", THINK),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek-v3", THINK),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek-dsml", THINK),
    "deepseek-ai-DeepSeek-V4-Flash-0731": ("deepseek-dsml", THINK),
    "deepseek-ai-DeepSeek-V4": ("deepseek-dsml", THINK),
    "fireworks-ai-llama-3-firefunction-v2": ("firefunction", None),
    "google-gemma-2-2b-it": ("generic", None),
    "google-gemma-4-31B-it-interleaved": ("gemma4", "<channel|>"),
    "google-gemma-4-31B-it": ("gemma4", "<channel|>"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", THINK),
    "ibm-granite-granite-4.0": ("hermes", None),
    "ibm-granite-granite-4.1": ("hermes", None),
    "inclusionai-ling-3.0-flash": ("glm", THINK),
    "llama-cpp-deepseek-r1": ("deepseek-r1", THINK),
    "llama-cpp-rwkv-world": ("generic", THINK),
    "meetkai-functionary-medium-v3.1": ("function-tag", None),
    "meetkai-functionary-medium-v3.2": ("functionary", None),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", None),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", None),
    "meta-llama-Llama-3.3-70B-Instruct": ("llama3", None),
    "microsoft-Phi-3.5-mini-instruct": ("generic", None),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral-args", "[/THINK]"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None),
    "moonshotai-Kimi-K2": ("kimi-k2", None),
    "muse-glimmer": ("muse", "<|eom|><|start|>assistant"),
    "openai-gpt-oss-120b": ("gpt-oss", "<|end|>"),
    "openbmb-MiniCPM5-1B": ("minicpm", THINK),
    "poolside-Laguna-S-2.1": ("glm", THINK),
    "poolside-Laguna-XS-2.1": ("glm", THINK),
    "poolside-Laguna-XS.2": ("glm", THINK),
    "tencent-Hy3": ("hunyuan", "</think:opensource>"),
    "unsloth-Apriel-1.5": ("json-list", "[BEGIN FINAL RESPONSE]"),
    "unsloth-mistral-Devstral-Small-2507": ("mistral-args", None),
    "upstage-Solar-Open-100B": ("solar", "<|end|><|begin|>assistant"),
}


@pytest.mark.slow
@whole_corpus
def test_format_calls_and_reasoning(name):
    speaker = Speaker(source_of(name), controls=True)
    syntax = speaker.chat._syntax
    assert (syntax.name, syntax.thoughts.closer if syntax.frame.reasons else None) == EXPECTED[name]
    check_calls(speaker)
    if syntax.frame.reasons:
        check_reasoning(speaker)
