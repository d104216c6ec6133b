"""The examples' API prompts. Needs only the standard library."""

import json
from pathlib import Path
from typing import Any

from .client import Client, Result
from .environment import DEV, ROOT

EXAMPLES = ROOT / "examples_workflows"
FIRST = "wan22_i2v_lightx2v"
VIDEOS = DEV / "videos"
HOURS = 3600


def load_example(name: str) -> dict[str, dict[str, Any]]:
    return json.loads((EXAMPLES / "api" / f"{name}.json").read_text(encoding="utf-8"))


def run_and_report(client: Client, prompt: dict[str, dict[str, Any]]) -> Result:
    """Prints what WanSprint's nodes said."""
    print("Running the example. The first run compiles, which takes about a minute.", flush=True)
    result = client.run(prompt, timeout=6 * HOURS)
    for node, output in sorted(result.entry["outputs"].items()):
        if "text" in output:
            print(f"\n{prompt[node]['class_type']} (node {node})\n  " + output["text"][0].replace("\n", "\n  "))
    return result


def make_video(client: Client, prompt: dict[str, dict[str, Any]]) -> None:
    """Prints last the path of a copy of the video."""
    result = run_and_report(client, prompt)
    saver = next(node for node, entry in prompt.items() if entry["class_type"] == "SaveVideo")
    [saved] = result.output(saver)["images"]
    path = VIDEOS / Path(saved["filename"]).name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(client.download(saved))
    print(f"\nThe video:\n{path}")
