"""Tells which environment variables may be secret. Those reach the job, but are written to no file."""

import hashlib
import os
import re
from collections.abc import Mapping

_PASSWORD_WORD = re.compile(r".*(PASSWORD|PASSWD|PASSPHRASE|PASSCODE)S?|(DB|PG|SSH|USER|ADMIN)?PASS|.*PWD?")
_SECRET_WORD = re.compile(
    r".*(TOKEN|SECRET|KEY|COOKIE|CRED|CREDENTIAL)S?|O?AUTH\d?|AUTHORIZATION|BEARER|JWT|PRIVATE|WEBHOOK|DSN|PAT"
)
# Lmod and Environment Modules keep their state and their commands in these, partly in base64.
_MODULE_SYSTEM_VARIABLE = re.compile(r"_ModuleTable\w+|_*(LMOD|MODULES)_\w+|BASH_FUNC_(_?module\w*|ml|switchml)\W+")
_NUMBER_OR_SWITCH = re.compile(r"-?\d{0,7}(\.\d+)?(e-?\d+)?|0x\w{1,4}|true|false|yes|no|on|off|none", re.IGNORECASE)
_URL_OR_TEXT_WITH_PASSWORD = re.compile(
    r"://\S*[@?]|password|PRIVATE KEY|bearer |(pwd|passwd|api.?key|token|secret|authorization)\W?\s*[=:]", re.IGNORECASE
)
_LONG_WORD_OR_UUID = re.compile(r"[A-Za-z0-9]{19,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# A login sets these anew each time, and no job depends on them.
_LOGIN_VARIABLE = re.compile(r"(SSH|DBUS|XDG|VSCODE|GPG|KRB5)\w*|XAUTHORITY|INVOCATION_ID")


def _has_random_capitals(text: str) -> bool:
    """Names have a capital at the start of a word. Random text has them anywhere."""
    odd_places = re.findall(r"(?=[a-z\d][A-Z]|[A-Z]{2}[a-z]|[A-Z]\d)", text)
    return len(odd_places) >= max(len(text) / 9, 4) and not text.isupper()


def _is_a_path(value: str) -> bool:
    """Base64 may start with a slash too, but not with a folder that exists."""
    first_folder = re.match(r"/[^/:]+", value)
    return bool(first_folder and os.path.exists(first_folder[0]))


def looks_random(text: str) -> bool:
    """Return whether the text holds something like a token, as against a name such as resnet50_imagenet_v2."""
    has_digits = any(re.search(r"\d", found) for found in _LONG_WORD_OR_UUID.findall(text))
    return has_digits or any(map(_has_random_capitals, re.findall(r"[\w+=/-]{19,}", text)))


def is_secret(name: str, value: str) -> bool:
    """Return whether the variable's name or its value suggests that it holds a secret."""
    if _MODULE_SYSTEM_VARIABLE.fullmatch(name) or name in ("PWD", "OLDPWD"):
        return False
    words = re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name)
    if any(_PASSWORD_WORD.fullmatch(word.upper().rstrip("0123456789")) for word in words):
        return True
    if any(_SECRET_WORD.fullmatch(word.upper().rstrip("0123456789")) for word in words):
        # MAX_NEW_TOKENS=128 is no secret, and neither is the path of a file that holds one.
        return not (_is_a_path(value) and os.path.exists(value)) and not _NUMBER_OR_SWITCH.fullmatch(value)
    return bool(_URL_OR_TEXT_WITH_PASSWORD.search(value)) or (not _is_a_path(value) and looks_random(value))


def names_in(environment: Mapping[str, str]) -> list[str]:
    """Return the sorted names of the variables that may be secret."""
    return sorted(name for name, value in environment.items() if is_secret(name, value))


def _tag(name: str, salt: str) -> str:
    return hashlib.sha256(os.fsencode(f"{salt} {name} {os.environ.get(name)}")).hexdigest()[:4]


def tags(names: list[str], salt: str) -> dict[str, str]:
    """Return sixteen bits of each secret's hash: enough to see that it has changed, and too few to find it by."""
    return {name: _tag(name, salt) for name in names}


def changed(names: list[str], earlier_tags: Mapping[str, str], salt: str) -> list[str]:
    """Return those of the names whose values are not the ones that `tags` saw."""
    return [
        name for name in names if not _LOGIN_VARIABLE.fullmatch(name) and earlier_tags.get(name) != _tag(name, salt)
    ]
