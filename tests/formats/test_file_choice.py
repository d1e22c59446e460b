import pytest

from llmsrv.formats.hub.file_choice import Wanted, choose_files
from llmsrv.system.errors import StartupError

SIDECARS = [
    *(f"{kind}-m-Q8_0.gguf" for kind in ("eagle3", "mtp", "dflash", "dspark", "mmproj")),
    *("MTP/m-Q8_0.gguf", "MTP/m-Q4_K_M-MTP.gguf", "a/mtp-m-Q4_K_M.gguf", "a-eagle3-Q8_0.gguf", "a.mmproj-Q8_0.gguf"),
    *("imatrix.gguf", "imatrix_unsloth.gguf", "a.imatrix.gguf"),
]


@pytest.mark.parametrize(
    "quant, listing, chosen",
    [
        ("Q4_0", ["m-Q4_0_4_4.gguf", "model-Q4_0.gguf"], "model-Q4_0.gguf"),
        ("Q4_K_XL", ["m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"], "m-UD-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", ["m-Q4_K_XL.gguf", "m-UD-Q4_K_XL.gguf"], "m-UD-Q4_K_XL.gguf"),
        ("Q2_K", ["m-IQ2_K.gguf", "model-Q2_K.gguf"], "model-Q2_K.gguf"),
        ("F16", ["m-BF16.gguf", "m-F16.gguf"], "m-F16.gguf"),
        ("F16", ["m-BF16.gguf", "m-Q8_0.gguf"], "m-BF16.gguf"),
        ("Q6_K", ["Q6_K/m.gguf", "Q8_0/m.gguf"], "Q6_K/m.gguf"),
        ("Q8_0", ["z-Q8_0.gguf", "a-longer-Q8_0.gguf"], "a-longer-Q8_0.gguf"),
        ("", ["m-Q4_0.gguf", "m-Q4_K_S.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf"),
        ("", ["m-Q4_0.gguf", "m-IQ4_XS.gguf"], "m-IQ4_XS.gguf"),
        ("", ["m-MTP-Q4_K_M.gguf", "m-Q8_0.gguf"], "m-MTP-Q4_K_M.gguf"),
        ("", ["m-imatrix-Q4_K_M.gguf", "m-imatrix-Q8_0.gguf", "imatrix.gguf"], "m-imatrix-Q4_K_M.gguf"),
        ("", [*SIDECARS, "z-MXFP4.gguf"], "z-MXFP4.gguf"),
        ("Q8_0", [*SIDECARS, "z-Q8_0.gguf"], "z-Q8_0.gguf"),
    ],
)
def test_the_file_that_a_name_leads_to(quant, listing, chosen):
    assert choose_files(Wanted("o/r", quant), listing) == [chosen]


def test_a_quant_that_only_sidecars_have_is_refused():
    with pytest.raises(StartupError, match=r"no Q8_0 file; choose one of: MXFP4$"):
        choose_files(Wanted("o/r", "Q8_0"), [*SIDECARS, "z-MXFP4.gguf"])


def test_sidecars_alone_are_no_model():
    with pytest.raises(StartupError, match="no whole model"):
        choose_files(Wanted("o/r"), SIDECARS[:7])
    folder = ["model.safetensors", "config.json", "tokenizer.json"]
    assert choose_files(Wanted("o/r"), SIDECARS[:7] + folder) == folder


@pytest.mark.parametrize("numbers", [("00000", "00001", "00002"), ("1", "2"), ("000001", "000002")])
def test_safetensors_shards_are_found_however_they_are_numbered(numbers):
    shards = [f"model-{number}-of-{numbers[-1]}.safetensors" for number in numbers]
    needed = [*shards, "model.safetensors.index.json", "config.json", "tokenizer.json"]
    assert choose_files(Wanted("o/r"), ["original/model.safetensors", "consolidated.safetensors", *needed]) == needed
