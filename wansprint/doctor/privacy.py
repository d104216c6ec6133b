"""Takes the user's name and secrets out of a report. Paths stay usable in a shell, through its own variables."""

import getpass
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress

SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|API_?KEY|ACCESS_?KEY", re.IGNORECASE)
SECRETS = re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|sk-)[\w-]{12,}|(?<=://)[^/\s@]+(?=@)")
SHORTEST_SECRET = 6
HIDDEN = "<hidden>"


def anonymous(text: str, environment: Mapping[str, str] = os.environ, platform: str = sys.platform) -> str:
    for name, value in environment.items():
        if SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET:
            text = text.replace(value, HIDDEN)
    text = SECRETS.sub(HIDDEN, text)
    variables = ("USERPROFILE", "USERNAME") if platform == "win32" else ("HOME", "USER")
    home, user = (f"%{name}%" if platform == "win32" else f"${{{name}}}" for name in variables)
    if len(folder := environment.get(variables[0], "").rstrip("\\/")) > 2:
        # An error may quote a path with doubled or other slashes.
        pattern = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", folder)))
        text = re.sub(rf"(?<![\w.]){pattern}(?![\w-])", lambda _: home, text, flags=re.IGNORECASE)
    for name in _user_names(environment):
        # Only within a path, since a name may well be "comfy" or "user".
        text = re.sub(rf"(?<=[\\/_-]){re.escape(name)}(?=[\\/_.-]|\W*$|\s)", lambda _: user, text, flags=re.I | re.M)
    # Another user's folder, or this one's under Windows' short name.
    return re.sub(r"(?i)((?:\\+|/)(?:home|Users)(?:\\+|/))(?![%$])[^\\/\n\"']+", rf"\1{HIDDEN}", text)


def _user_names(environment: Mapping[str, str]) -> list[str]:
    names = {environment.get(variable, "") for variable in ("USER", "USERNAME", "LOGNAME")}
    with suppress(OSError, KeyError, ImportError):
        names.add(getpass.getuser())
    return sorted(filter(None, names), key=len, reverse=True)
