import pytest

from cosilo.core.errors import CosiloError
from cosilo.core.toml import read_toml


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b\xa0= 1", "non-breaking"),
        ("b =\xa01", "non-breaking"),
        ("\xa0\xa0b = 1", "non-breaking"),
        ("b = [1,\u202f2]", "non-breaking"),
        ("b = 1\xa0", "non-breaking"),
        ("b = 1\xa0000", "non-breaking"),
        ("b\u200b = 1", "invisible"),
        ("b = \u201cx\u201d", "curly quote"),
        ('b = "x\u201d', "curly quote"),
        ("b = \u22121", "MINUS SIGN"),
        ("b = 1\rc = 2", "carriage return"),
        ("```", "backtick"),
        ("b = x", "straight quotes"),
    ],
)
def test_the_character_at_fault_is_named_with_its_line(tmp_path, line, cause):
    (file := tmp_path / "study.toml").write_bytes(f'a = "\xa0"\r\n{line}\r\n'.encode())
    with pytest.raises(CosiloError, match=f"line 2.*{cause}"):
        read_toml(file)
