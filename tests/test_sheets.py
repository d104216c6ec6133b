"""`wansprint generate --jobs`: sheets as people save them, bad rows, and runs that are stopped."""

import os
import shutil
import subprocess
import threading
import time

import pytest
from clips import UNCOMPILED, clips_in, python, results_in, single_files, write_image
from filelock import FileLock
from studio import mentions

from wansprint.batch import worker
from wansprint.batch.folder import DRAFT, LOCK
from wansprint.batch.record import PIECE_BYTES, PIECES, Record, fingerprint
from wansprint.native.renderer import FileRenderer

CLEAN = """name,prompt,negative-prompt,cfg,seed,lora,lora
kite,"a kite, red; ""high"" up",blur,3.5,12,style.safetensors:0.5,
café,"two
lines",,1,7000000,,
"""
VARIANTS = {
    "byte-order mark and CRLF.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas.csv": (
        "sep=;\nName;Prompt;Negative Prompt;CFG;Seed;LoRA 1;LoRA 2;;\n"
        'kite;"a kite, red; ""high"" up";blur;3,5;12,0;;style.safetensors:0.5;;\ncafé;"two\nlines";;1;7.000.000;;;;\n'
    ),
    "title, notes and empty rows.CSV": (
        "Night 3, by name,,\n,,\n\n, NAME ,--prompt,negative_prompt,cfg,seed,lora,# Notes\n,,,\n"
        ',kite.mp4, "a kite, red; ""high"" up",blur ,"3,5",12,"""style.safetensors"":0.5",redo\n\n'
        ', NAME ,--prompt,negative_prompt,cfg,seed,lora,# Notes\n,café,"two\nlines",,1.0,"7,000,000"\n,,,,,,,a remark\n'
    ),
    "tabs.txt": (
        'name\tprompt\tnegativePrompt\tcfg\tseed\tlora\nkite\t"a kite, red; ""high"" up"\tblur\t3.5\t12\t'
        'style.safetensors:0.5\ncafé\t"two\nlines"\t\t1\t7 000 000\tnone'
    ),
    "lines.jsonl": (
        '{"name": "kite", "prompt": "a kite, red; \\"high\\" up", "negative_prompt": "blur", "cfg": 3.5, "seed": 12, '
        '"lora": ["style.safetensors:0.5"]}\r\n\n{"Name": "café", "prompt": "two\\nlines", "cfg": 1, '
        '"seed": "7000000", "Remarks": true, "image": null}'
    ),
}


@pytest.fixture
def flags(models, tmp_path):
    (tmp_path / "sheets").mkdir()
    shutil.copy(models / "loras/lightning.safetensors", tmp_path / "sheets/style.safetensors")
    return ["generate", *single_files(models), "--size", "32x32", "--frames", "5", "--steps", "2", *UNCOMPILED]


@pytest.fixture
def render(wansprint, flags, tmp_path):
    def run(text, *more, name="rows.csv", status=0):
        (tmp_path / "sheets" / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return wansprint(*flags, "--device", "cpu", "--jobs", f"sheets/{name}", "-o", "clips", *more, status=status)

    return run


def counts(result):
    return result["rendered"], result["done_before"], result["failed"]


def test_each_row_gives_the_clip_of_its_flags(render, wansprint, flags, tmp_path):
    assert counts(render(CLEAN, "--seed", "3", "--fps", "8")) == (2, 0, 0)
    assert mentions(wansprint.err, "Rendering: 100%", "2 of 2 clips")
    own = {
        "kite": ["--prompt", 'a kite, red; "high" up', "--negative-prompt", "blur", "--cfg", "3.5", "--seed", "12"],
        "café": ["--prompt", "two\nlines", "--cfg", "1", "--seed", "7000000"],
    }
    own["kite"] += ["--lora", "sheets/style.safetensors:0.5"]
    for name, settings in own.items():
        wansprint(*flags, *settings, "--fps", "8", "--device", "cpu", "-o", f"alone/{name}.mp4")
    assert clips_in(tmp_path / "clips") == clips_in(tmp_path / "alone")
    rows = results_in(tmp_path / "clips")
    assert [(row["line"], row["file"], row["outcome"]) for row in rows] == [
        ("2", "kite.mp4", "done"),
        ("3", "café.mp4", "done"),
    ]
    assert all(float(row["seconds"]) >= 0 for row in rows)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_sheet_as_people_save_it_asks_for_the_same_clips(render, name):
    render(CLEAN)
    assert counts(render(VARIANTS[name], name=name)) == (0, 2, 0)


REFUSED = {
    "save it as CSV UTF-8": CLEAN.encode("cp1252"),
    "is not UTF-8": CLEAN.encode("utf-16"),
    "no header with the column name": "prompt,seed\na,1",
    "line 2: 'promt' is no setting": "Title\nname,promt,seed\na,b,1",
    "'quality' is no setting of one clip": "name,prompt,quality\na,b,exact",
    "line 3: unexpected end of data": 'name,prompt\na,b\nc,"open\nd,e',
    "has 0 clips": "name,prompt\n,\n",
    "has 10,001 clips": "name,prompt\n" + "a,b\n" * 10_001,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_sheet_that_cannot_be_read_is_refused_whole(render, tmp_path, cause):
    assert cause in render(REFUSED[cause], status=1)["error"]
    assert not (tmp_path / "clips").exists()


BAD_ROWS = {
    ",a": "no name",
    "../out,a": "'.'",
    "/tmp/out,a": "'/'",
    "C:out,a": "':'",
    "a\\b,a": "'\\\\'",
    "NUL.tar,a": "for a device",
    f"{'é' * 101},a": "longer than",
    "GOOD,a": "Line 2 has the name",
    "b,": "no prompt",
    "c,#NAME?": "formula's error",
    "d,a,9.87949E+14": "Format that column as text",
    "e,a,1.000": "no whole number",
    'f,a,,"1,5",style.safetensors:9999': "from -100 to 100",
    'g,a,,,"style.safetensors:3,1"': "may be 3.1",
    "h,a,,,gone.safetensors": "gone.safetensors is not there",
    "i,a,,,,80": "4n + 1",
    "j,a,,,,,,comma": "is in no column",
    f"k,{'é' * 3000}": "limit is 2,048",
    "l,a,,,rows.csv": "not a safetensors file",
}


def test_all_rows_are_checked_first_and_a_bad_one_fails_alone(render, wansprint, tmp_path):
    result = render("\n".join(["name,prompt,seed,cfg,lora,frames", "good,a", *BAD_ROWS, "last,a"]), status=1)
    assert counts(result) == (2, 0, len(BAD_ROWS))
    for line, (row, cause) in enumerate(zip(results_in(tmp_path / "clips")[1:], BAD_ROWS.values(), strict=False), 3):
        assert (row["line"], row["outcome"]) == (str(line), "failed") and cause in row["error"]
        assert wansprint.err.index(f"Line {line} fails") < wansprint.err.index("Rendering")
    assert sorted(path.name for path in tmp_path.rglob("*.mp4")) == ["good.mp4", "last.mp4"]


def test_a_json_line_that_is_no_clip_fails_alone(render):
    lines = ['{"name": "a", "prompt": "b"', "[]", '{"name": "b", "prompt": {}}', '{"name": "c", "promt": "d"}']
    lines += ['{"name": "d", "prompt": "\\ud800"}', '{"name": "e", "prompt": "a", "prompt": "b"}']
    result = render("\n".join([*lines, '{"name": 7, "prompt": "a"}']), name="rows.jsonl", status=1)
    causes = ["whole JSON object", "whole JSON object", "neither text", "'promt'", "Unicode", "twice"]
    assert [cause in row["error"] for cause, row in zip(causes, result["rows"], strict=False)] == [True] * 6
    assert result["rows"][-1]["file"] == "7.mp4" and counts(result) == (1, 0, 6)


def test_a_clip_that_fails_while_it_renders_or_whose_file_has_changed_fails_alone(render, tmp_path, monkeypatch):
    sample = FileRenderer._sample

    def failing(self, work, expert):
        if work.result.clip.name == "a":
            with (tmp_path / "sheets/style.safetensors").open("r+b") as file:
                file.seek(-2, os.SEEK_END)
                file.write(b"12")
            raise RuntimeError("a kernel broke")
        sample(self, work, expert)

    monkeypatch.setattr(FileRenderer, "_sample", failing)
    rows = render("name,prompt,lora\na,a\nb,b,style.safetensors\nc,c", status=1)["rows"]
    assert "a kernel broke" in rows[0]["error"] and "not the file that it was" in rows[1]["error"]
    assert [*clips_in(tmp_path / "clips")] == ["c"]


def test_text_in_the_results_stays_text(render, tmp_path):
    render('name;prompt;cfg\n=1+1;a\n@a;a\n"x,-2";a\n007;a\n+b;a;"1;=2"', status=1)
    rows = results_in(tmp_path / "clips", ";")
    assert [row["file"] for row in rows] == ["'=1+1.mp4", "'@a.mp4", "x,'-2.mp4", "007.mp4", "'+b.mp4"]
    assert ";'=2" in rows[-1]["error"] and "," in rows[0]["seconds"]
    assert (tmp_path / "clips/=1+1.mp4").exists()


def test_a_changed_row_gets_a_new_name_and_replaces_nothing(render, tmp_path):
    folder = tmp_path / "clips"
    folder.mkdir()
    (folder / "own.mp4").write_text("a video of the user's")

    def files(seed, more=""):
        return [row["file"] for row in render(f"name,prompt,seed\na,a,{seed}\nown,a,1\na_3,a,1\n{more}")["rows"]]

    assert files(1) == ["a.mp4", "own_2.mp4", "a_3.mp4"]
    before = {path: path.read_bytes() for path in folder.glob("*.mp4")}
    assert files(2)[0] == "a_2.mp4" and files(3)[0] == "a_4.mp4" and files(1)[0] == "a.mp4"
    assert {path: path.read_bytes() for path in before} == before
    (folder / "a.mp4").unlink()
    assert files(2)[0] == "a_2.mp4" and files(4)[0] == "a_5.mp4"
    assert files(2, "a_2,a,2")[::3] == ["a_2.mp4", "a_2_2.mp4"]
    assert counts(render("name,prompt,seed\na,a,2", "--shift", "6")) == (1, 0, 0)


def test_a_file_counts_by_its_content(wansprint, models, tmp_path):
    flags = ["generate", *single_files(models, "i2v"), "--size", "32x32", "--frames", "5", "--steps", "1", *UNCOMPILED]

    def render(image):
        (tmp_path / "rows.csv").write_text(f"name,prompt,image\na,a,{image.name}")
        return wansprint(*flags, "--jobs", "rows.csv", "-o", "clips")["rows"][0]["file"]

    assert render(write_image(tmp_path / "one.png", 1)) == render(write_image(tmp_path / "copy.png", 1)) == "a.mp4"
    assert render(write_image(tmp_path / "one.png", 2)) == "a_2.mp4"

    with (large := tmp_path / "large").open("wb") as file:
        file.truncate(3 * PIECES * PIECE_BYTES)
        file.flush()
        before = fingerprint(str(large))
        file.seek(2 * PIECES * PIECE_BYTES)
        file.write(b"1" * 3 * PIECE_BYTES)
    assert fingerprint(str(large)) != before


def test_a_row_that_drops_lightx2v_and_keeps_its_steps_is_warned_of(render, models, tmp_path):
    lightx2v = shutil.copy(models / "loras/lightning.safetensors", "wan_lightx2v.safetensors")
    rows = render("name,prompt,lora\na,a,\nb,a,style.safetensors:3", "--lora", lightx2v)["rows"]
    assert rows[0]["warnings"] == [] and "without Lightx2v" in rows[1]["warnings"][0]
    assert "strength 1.0, not 3" in results_in(tmp_path / "clips")[1]["warnings"]
    assert [Record.read(tmp_path / f"clips/{name}.mp4").flags["cfg"] for name in "ab"] == ["1.0", "3.5"]


def test_a_clip_is_encoded_while_the_next_one_samples(render, monkeypatch):
    second_samples = threading.Event()
    overlaps = []
    sample, encode = FileRenderer._sample, worker.encode_video

    def noted(self, work, expert):
        if work.result.clip.name == "b":
            second_samples.set()
        sample(self, work, expert)

    def waiting(*args):
        overlaps.append(second_samples.wait(60))
        encode(*args)

    monkeypatch.setattr(FileRenderer, "_sample", noted)
    monkeypatch.setattr(worker, "encode_video", waiting)
    assert counts(render("name,prompt\na,a\nb,b")) == (2, 0, 0) and overlaps == [True, True]


def test_results_that_are_open_elsewhere_stop_no_clip_and_a_second_run_is_refused(render, tmp_path):
    (tmp_path / "clips/rows_wansprint_results.csv").mkdir(parents=True)
    result = render(CLEAN)
    assert counts(result) == (2, 0, 0) and result["results"] is None
    with FileLock(tmp_path / "clips" / LOCK):
        assert "Another run" in render(CLEAN, status=1)["error"]


def test_after_a_kill_the_same_command_does_only_what_is_left(render, flags, tmp_path):
    sheet = "name,prompt,steps\na,a,\nb,b,\nslow,c,150\nd,d,"
    (tmp_path / "sheets/rows.csv").write_text(sheet)
    folder = tmp_path / "clips"
    command = python("-m", "wansprint", *flags, "--device", "cpu", "--jobs", "sheets/rows.csv", "-o", folder)
    with (log := tmp_path / "log").open("w") as file, subprocess.Popen(**command, stderr=file) as process:
        while not (folder / "b.mp4").exists():
            assert process.poll() is None, log.read_text()
            time.sleep(0.01)
        process.kill()
    assert [*clips_in(folder)] == ["a", "b"] and results_in(folder)[2]["outcome"] == "waiting"
    stamps = {path: path.stat().st_mtime_ns for path in folder.glob("*.mp4")}
    (folder / DRAFT).write_text("half of a clip")
    assert counts(render(sheet.replace("150", "2"))) == (2, 2, 0)
    assert {path: path.stat().st_mtime_ns for path in stamps} == stamps
    assert {path.suffix for path in folder.iterdir()} - {".lock"} == {".mp4", ".csv"}
    assert {row["outcome"] for row in results_in(folder)} == {"done"}
