"""What the flags come to. flags.py says what each means."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from llmsrv.chat.conversation import ReasoningFormat
from llmsrv.cli.keys import ApiKey, tenants_of
from llmsrv.engine.request import Pooling
from llmsrv.graph import KvType
from llmsrv.kv.tenants import Tenant
from llmsrv.models.options import RopeFlags
from llmsrv.sampling.settings import Sampling
from llmsrv.system.errors import StartupError


@dataclass(frozen=True)
class Settings:
    model: Path | None = None
    hf_repo: str | None = None
    hf_file: str | None = None
    hf_token: str | None = field(default=None, repr=False)
    offline: bool = False
    alias: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    quantize: Literal["q8_0", "q4_0"] | None = None
    rope: RopeFlags = field(default_factory=RopeFlags)

    host: str = "127.0.0.1"
    port: int = 8080
    reuse_port: bool = False
    api_prefix: str = ""
    timeout: int = 600
    api_keys: tuple[ApiKey, ...] = field(default=(), repr=False)
    single_tenant: bool = False
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    ssl_cert_file: Path | None = None
    ssl_key_file: Path | None = None

    metrics: bool = False
    slots: bool = True
    ui: bool = True
    static_path: Path | None = None
    embeddings: bool = False
    reranking: bool = False
    pooling: Pooling | Literal["rank"] | None = None
    embd_normalize: int = 2
    spm_infill: bool = False

    backend: str | None = None
    list_devices: bool = False
    threads: int = -1
    gpu_layers: int | None = None
    devices: tuple[str, ...] | None = None
    tensor_split: tuple[float, ...] = ()

    rpc: tuple[str, ...] = ()
    rpc_listen: tuple[str, int | None] | None = None
    rpc_token: str | None = field(default=None, repr=False)
    rpc_timeout: int = 10
    mem: tuple[int, ...] = ()
    ray_address: str | None = None

    ctx_size: int = 0
    parallel: int = -1
    queue_limit: int = 1024
    request_memory: int = 512
    batch_size: int = 2048
    ubatch_size: int = 512
    cache_type_k: KvType = "f16"
    cache_type_v: KvType = "f16"
    cache_prompt: bool = True
    context_shift: bool = False
    keep: int = 0
    defrag_thold: float = 0.1
    slot_save_path: Path | None = None
    cache_disk_path: Path | None = None
    cache_disk_size: int = 8192

    draft_max: int = 16
    draft_lookup: bool = True
    draft_model: Path | None = None
    draft_hf_repo: str | None = None
    draft_ctx_size: int = 0
    draft_gpu_layers: int | None = None
    draft_devices: tuple[str, ...] | None = None

    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_format: ReasoningFormat = "auto"
    reasoning: bool = True
    reasoning_effort: str = "default"
    reasoning_allowed: bool = True

    predict: int = -1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    special: bool = False
    grammar: str = ""
    json_schema: dict[str, Any] | None = None
    sampling: Sampling = field(default_factory=Sampling)
    sampling_given: frozenset[str] = frozenset()  # its fields that were set, which beat the model's own values

    log_file: Path | None = None
    log_format: Literal["text", "json"] = "text"
    log_disable: bool = False
    verbosity: int = 3
    verbose: bool = False

    needless: tuple[str, ...] = ()  # flags and variables that were given and have no effect

    @property
    def tenants(self) -> dict[str, Tenant]:
        """Gives each key's tenant."""
        return tenants_of(self.api_keys, single=self.single_tenant)

    def __post_init__(self) -> None:
        for wrong, message in (
            (self.model and self.hf_repo, "-m and -hf both name a model; give one"),
            (self.draft_model and self.draft_hf_repo, "-md and -hfd both name a draft model; give one"),
            (self.hf_file and not self.hf_repo, "--hf-file needs --hf-repo"),
            (bool(self.ssl_cert_file) != bool(self.ssl_key_file), "TLS needs both --ssl-cert-file and --ssl-key-file"),
            (self.grammar and self.json_schema is not None, "a grammar and a JSON Schema cannot both hold; give one"),
            (
                (self.rpc_listen or self.mem or self.ray_address) and not self.rpc,
                "--rpc-listen, --mem and --ray-address need --rpc, which names the workers",
            ),
        ):
            if wrong:
                raise StartupError(message)
