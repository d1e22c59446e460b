"""Key files, and the tenants that they make."""

import pytest

from llmsrv.cli.keys import from_file, from_list, tenants_of
from llmsrv.system.errors import StartupError


def tenants(tmp_path, text, encoding="utf-8", single=False):
    (tmp_path / "keys").write_bytes(text.encode(encoding))
    return tenants_of(from_file(str(tmp_path / "keys")), single=single)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_of_one_name_are_one_tenant_and_any_other_key_is_its_own(tmp_path, encoding):
    found = tenants(tmp_path, "# team\r\nZoë K: one\r\nZoe\u0308 K :\ttwo \r\n\r\nthree\r\nfour", encoding)
    assert found["one"] == found["two"] and found["one"].name == "Zoë K"
    assert len({tenant.space for tenant in found.values()}) == 3 and "three" not in found["three"].name


def test_a_named_tenant_has_its_own_cache_from_the_start(tmp_path):
    assert tenants(tmp_path, "ann: one")["one"].space == tenants(tmp_path, "ann: one\nben: two")["one"].space == "ann"


def test_a_name_on_the_command_line_is_refused():
    with pytest.raises(ValueError, match="--api-key-file"):
        from_list("ann: one")


def test_a_key_with_a_colon_is_still_one_key(tmp_path):
    assert list(tenants(tmp_path, "user:secret\n")) == ["user:secret"]


@pytest.mark.parametrize(("text", "single"), [("one", False), ("ann: one", True), ("one\ntwo", True)])
def test_one_tenant_has_the_cache_that_a_server_with_no_key_has(tmp_path, text, single):
    assert {tenant.space for tenant in tenants(tmp_path, text, single=single).values()} == {""}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("ann one", "line 1 .* a space"),
        ("ann: one\nben:two", "line 2 .* colon"),
        ("ann: one\nben:", "line 2 .* colon"),
        ("ann: \nben: ", "line 1 .* colon"),
        ("../ann: one", "not plain"),
        ("one\u200b", "invisible"),
        ("ann: one\nben: one", "same API key"),
        ("ann: one\nAnn: two", "only in case"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_without_its_keys(tmp_path, text, said):
    with pytest.raises((ValueError, StartupError), match=said) as refusal:
        tenants(tmp_path, text)
    assert "two" not in str(refusal.value).replace(str(tmp_path), "")
