"""Tells a setting that holds a credential, by its name or by its value."""

import re

# Searched for in a name without its separators, so that HF-Token, hfToken and hf_token are one.
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|pwd|credential|cookie|bearer|signature|authoriz|(?:auth|key|keyid|pass)\d*$"
    r"|(?:api|access|account|private)key"
)
# Models have tokens too, so that word marks only a value that is neither a number nor a switch.
_TOKEN_NAME = re.compile(r"token(?!iz)")
_PLAIN_VALUE = re.compile(r"[-\d,. \[\]]{0,12}|true|false|auto", re.IGNORECASE)
_SECRET_VALUE = re.compile(
    r"\b(?:hf_|gh[pousr]_|sk-)[\w-]{20,}|\b(?:AKIA|ASIA)[A-Z0-9]{16}|PRIVATE KEY|\bBearer \S"
    r"|://[^/\s]+@|[?&]sig="  # a URL with a password, or a signed one
)
_NESTED_SETTING = re.compile(r"""(?=(?<![\w-])(?:([\w-]+)["']?\s*[=:]|--([\w-]+)\s)\s*["']?([^\s"',;&}]+))""")


def _is_secret_name(name: str, value: str) -> bool:
    letters = re.sub(r"[\W_]", "", name.lower())
    return bool(_SECRET_NAME.search(letters) or (_TOKEN_NAME.search(letters) and not _PLAIN_VALUE.fullmatch(value)))


def is_secret(name: str, value: str) -> bool:
    """Also where the value holds settings of its own, as in `env=HF_TOKEN=...` or `args=--api-key ...`."""
    nested = [(key or flag, inner) for key, flag, inner in _NESTED_SETTING.findall(value)]
    return bool(_SECRET_VALUE.search(value)) or any(_is_secret_name(*pair) for pair in [(name, value), *nested])
