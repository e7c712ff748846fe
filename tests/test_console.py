"""No command prints a URL's secret, or a control character from a name."""

import json

from tests.support.pictures import write_files
from tests.support.sources import images_at
from vitscale.console import log, printable

HOSTILE = "oak\x1b[2J\x1b]0;title\x07\r\x9b\u202e"


def test_names_are_shown_and_not_obeyed(cli, trained, tmp_path):
    source = write_files(tmp_path / "source", images_at(f"{HOSTILE}/", "elm\nError: x/"))
    said = [
        cli("shard", source, "out", "--dry-run"),
        cli("shard", source, "out", "--workers=1"),
        cli("predict", trained, source / HOSTILE / "0.jpg"),
        cli("evaluate", trained, "out", "--split=train", expect=2),
        cli("info", source / HOSTILE, expect=2),
    ]
    for text in (each.out + each.err for each in said):
        assert r"oak\x1b[2J\x1b]0;title\x07" in text
        assert text.replace("\n", "").isprintable()
        assert "\nError: x" not in text
    assert HOSTILE in json.loads(cli("info", "out", "--json").out)["classes"]


def test_secrets_are_hidden_whoever_prints_them(cli, capfd):
    url = "https://me:hunter2@host.invalid/a.txt?token=hunter2"
    assert "host.invalid" in (said := cli("verify", "dataset", url, expect=2).err)
    log.warning("Reading %s", url)
    print(url)
    out, err = capfd.readouterr()
    assert out == "https://***@host.invalid/a.txt?***\n"
    assert "hunter2" not in said + err


def test_ordinary_text_passes_and_colours_are_dropped():
    text = "café\t木 s3://lab/a b\\c\n"
    assert printable(f"\x1b[93m{text}\x1b[0m") == text
