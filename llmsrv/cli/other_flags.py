"""llama-server's flags and variables that llmsrv accepts to no effect, and those that it refuses."""

# None of these can change a reply here.
NEEDLESS_SWITCHES = frozenset(
    """
    -cb --cont-batching -nocb --no-cont-batching -kvu --kv-unified -no-kvu --no-kv-unified --jinja --no-jinja
    -dio --direct-io -ndio --no-direct-io --repack -nr --no-repack --no-host
    --cache-idle-slots --no-cache-idle-slots --swa-full --warmup --no-warmup --perf --no-perf --props --check-tensors
    -kvo --kv-offload -nkvo --no-kv-offload -bs --backend-sampling
    --no-ui-mcp-proxy --no-webui-mcp-proxy --spec-default
    --spec-draft-backend-sampling --no-spec-draft-backend-sampling
    -no-ag --no-agent --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps
    """.split()  # noqa: SIM905
)
NEEDLESS_WITH_VALUE = frozenset(
    """
    -tb --threads-batch --threads-http
    --cache-reuse -sps --slot-prompt-similarity -ctxcp --ctx-checkpoints --swa-checkpoints
    -cpent --checkpoint-every-n-tokens -sm --split-mode
    --mtmd-batch-max-tokens
    --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits
    --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits
    --spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits
    --draft-min --draft-n-min --draft-p-min --spec-draft-n-min --spec-draft-p-min
    --spec-draft-p-split
    --draft-p-split --spec-draft-threads -td --threads-draft --spec-draft-threads-batch -tbd --threads-batch-draft
    --spec-ngram-mod-n-min --spec-ngram-mod-n-max
    --spec-ngram-mod-n-match --spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits
    -lcs --lookup-cache-static -lcd --lookup-cache-dynamic -cms --checkpoint-min-step
    -lzm --lazy-mode
    """.split()  # noqa: SIM905
)
NEEDLESS_WITH_MODE = frozenset(("-fa", "--flash-attn", "-fit", "--fit", "--log-colors"))  # on, off, auto or nothing
_NEEDLESS_VARIABLES = """
    SWA_FULL FLASH_ATTN PERF KV_OFFLOAD REPACK NO_HOST LAZY_MODE DIO
    SPLIT_MODE FIT LOG_COLORS LOG_PREFIX LOG_TIMESTAMPS BACKEND_SAMPLING DRAFT_MIN
    SPEC_DRAFT_N_MIN
    SPEC_DRAFT_P_SPLIT SPEC_DRAFT_P_MIN SPEC_DRAFT_BACKEND_SAMPLING CTX_CHECKPOINTS CHECKPOINT_MIN_SPACING_NT
    KV_UNIFIED CACHE_IDLE_SLOTS CONT_BATCHING MTMD_BATCH_MAX_TOKENS THREADS_HTTP CACHE_REUSE
    ENDPOINT_PROPS JINJA
"""
NEEDLESS_VARIABLES = frozenset(f"LLAMA_ARG_{name}" for name in _NEEDLESS_VARIABLES.split()) | {
    "LLAMA_SERVER_SLOTS_DEBUG",
    "LLAMA_TRACE",
}

_NO_VIDEO = "llmsrv reads no video; leave it out"
_NO_TOOLS = "run tools in the client"
# Names in capitals are variables, after LLAMA_ARG_. One that is set to off is not refused.
_REFUSED = {
    "--control-vector --control-vector-scaled --control-vector-layer-range": "leave it out",
    "--video-fps --video-timestamp-interval --video-ffmpeg-dir": _NO_VIDEO,
    "VIDEO_FPS VIDEO_TIMESTAMP_INTERVAL VIDEO_FFMPEG_DIR": _NO_VIDEO,
    "-cl --cache-list": "run `llmsrv list`",
    "-mu --model-url -dr --docker-repo MODEL_URL DOCKER_REPO": "download the file and give -m, or use -hf",
    "-mg --main-gpu MAIN_GPU": "only 0 is accepted; name the GPU with --device",
    "--spec-synth-len --spec-synth-rates SPEC_SYNTH_LEN SPEC_SYNTH_RATES": (
        "llmsrv accepts only the draft tokens that the model would write; leave it out"
    ),
    "--log-prompts-dir": "log prompts with -v and --log-file",
    "--tools --tools-runtime -ag --agent TOOLS TOOLS_RUNTIME AGENT": _NO_TOOLS,
    "--mcp-servers-config --mcp-servers-json MCP_SERVERS_CONFIG MCP_SERVERS_JSON": _NO_TOOLS,
    "--ui-mcp-proxy --webui-mcp-proxy UI_MCP_PROXY WEBUI_MCP_PROXY": _NO_TOOLS,
}
REFUSED = {
    name if name.startswith("-") else f"LLAMA_ARG_{name}": hint
    for names, hint in _REFUSED.items()
    for name in names.split()
}
