"""llama-server's flags that llmsrv accepts to no effect, and those that it refuses."""

# None of these can change a reply here.
NEEDLESS_SWITCHES = frozenset(
    """
    -cb --cont-batching -nocb --no-cont-batching -kvu --kv-unified -no-kvu --no-kv-unified --jinja --no-jinja
    --mlock --mmap --no-mmap -dio --direct-io -ndio --no-direct-io --repack -nr --no-repack --no-host
    --cache-idle-slots --no-cache-idle-slots --swa-full --warmup --no-warmup --perf --no-perf --props --check-tensors
    -kvo --kv-offload -nkvo --no-kv-offload --op-offload --no-op-offload -cmoe --cpu-moe -bs --backend-sampling
    --mmproj-auto --no-mmproj --no-mmproj-auto --mmproj-offload --no-mmproj-offload --prefill-assistant -e --escape
    --no-skip-chat-parsing --no-ui-mcp-proxy --no-webui-mcp-proxy --spec-default --no-escape
    --spec-draft-cpu-moe -cmoed --cpu-moe-draft --spec-draft-backend-sampling --no-spec-draft-backend-sampling
    --cors-credentials --no-log-jsonl -no-ag --no-agent
    --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps
    """.split()  # noqa: SIM905
)
NEEDLESS_WITH_VALUE = frozenset(
    """
    -tb --threads-batch --threads-http --prio --prio-batch --poll --poll-batch --cpu-strict --cpu-strict-batch --numa
    --cache-reuse -cram --cache-ram -sps --slot-prompt-similarity -ctxcp --ctx-checkpoints --swa-checkpoints
    -cpent --checkpoint-every-n-tokens -sm --split-mode -fitt --fit-target -fitc --fit-ctx -ncmoe --n-cpu-moe
    --sleep-idle-seconds --ui-config --ui-config-file --webui-config --webui-config-file
    --draft-min --draft-n-min --draft-p-min --spec-draft-n-min --spec-draft-p-min -ctkd -ctvd
    --spec-draft-type-k --cache-type-k-draft --spec-draft-type-v --cache-type-v-draft --spec-draft-p-split
    --draft-p-split --spec-draft-threads -td --threads-draft --spec-draft-threads-batch -tbd --threads-batch-draft
    --spec-draft-override-tensor -otd --override-tensor-draft
    --spec-draft-n-cpu-moe -ncmoed --n-cpu-moe-draft --spec-ngram-mod-n-min --spec-ngram-mod-n-max
    --spec-ngram-mod-n-match --spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits
    -lcs --lookup-cache-static -lcd --lookup-cache-dynamic -cms --checkpoint-min-step
    -lm --load-mode -lzm --lazy-mode
    """.split()  # noqa: SIM905
)
NEEDLESS_WITH_MODE = frozenset(("-fa", "--flash-attn", "-fit", "--fit", "--log-colors"))  # on, off, auto or nothing

_ONE_MODEL = "one llmsrv serves one model; start one for each"
# Names in capitals are variables, after LLAMA_ARG_.
_REFUSED = {
    "--lora --lora-scaled --lora-init-without-apply": "merge the adapter into the model",
    "--control-vector --control-vector-scaled --control-vector-layer-range": "leave it out",
    "--override-kv": "change the file's metadata instead",
    "-mm --mmproj -mmu --mmproj-url --image-min-tokens --image-max-tokens --media-path MMPROJ MMPROJ_URL": (
        "llmsrv reads only text; leave it out"
    ),
    "-mu --model-url -dr --docker-repo MODEL_URL DOCKER_REPO": "download the file and give -m, or use -hf",
    "--models-dir --models-preset --models-max --models-autoload MODELS_DIR MODELS_PRESET": _ONE_MODEL,
    "-C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb --cpu-range-batch": "start llmsrv under taskset",
    "-mg --main-gpu MAIN_GPU": "only 0 is accepted; name the GPU with --device",
    "-ot --override-tensor OVERRIDE_TENSOR": "llmsrv places whole layers; use -ngl and -ts",
    "--adaptive-target --adaptive-decay": "use --mirostat",
    "--no-prefill-assistant PREFILL_ASSISTANT": "a final assistant message is always continued",
    "--log-jsonl LOG_JSONL": "use --log-format json",
    "--skip-chat-parsing SKIP_CHAT_PARSING": "for raw text, use /apply-template and then /completion",
    "--tools --ui-mcp-proxy --webui-mcp-proxy -ag --agent TOOLS AGENT": "run tools in the client",
}
ALWAYS_ON = frozenset({"LLAMA_ARG_PREFILL_ASSISTANT"})  # refused if it is off; the others, unless they are
REFUSED = {
    name if name.startswith("-") else f"LLAMA_ARG_{name}": hint
    for names, hint in _REFUSED.items()
    for name in names.split()
}
