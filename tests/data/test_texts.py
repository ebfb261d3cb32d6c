import pytest

from trl_adpo.data.texts import candidates, read_texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.txt", "\ufefftench\r\n\r\nwhite\xa0shark \r\n"),
        ("names.txt", "n01440764 tench\nn01484850 white shark"),
        ("names.csv", "id,Class name\n0,tench\n1,white shark"),
        ("names.csv", "name\ntench\nwhite shark"),
        ("names.json", '{"0": ["n01440764", "tench"], "1": ["n01484850", "white shark"]}'),
    ],
)
def test_a_file_of_texts_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_texts(tmp_path / name) == ["tench", "white shark"]


def test_a_name_is_cut_at_its_first_synonym_unless_it_stands_alone():
    assert candidates(["tench, Tinca"], ["a {}", "no {}"]) == {"tench, Tinca": ("a tench", "no tench")}
    assert candidates(["a dog, asleep"], ["{}"]) == {"a dog, asleep": ("a dog, asleep",)}
    with pytest.raises(ValueError, match="over the limit"):
        candidates(map(str, range(20_000)), [f"{{}} {number}" for number in range(80)])
