"""Keeps a database's password out of everything that is printed or saved."""

import re
from urllib.parse import unquote

PASSWORD_VARIABLE = "HYPERTUNE_STORAGE_PASSWORD"
# The password runs to the last @, which people forget to escape. The user may be one of Hydra's `${a:b}`.
_BEFORE_HOST = re.compile(r"(\w://(?:\$\{[^}]*\}|[^:/])*+):(.*)@")
_IN_QUERY = re.compile(r"(?<=[?&])password=([^&]*)&?")


def split_password(url: str) -> tuple[str, str | None]:
    """Return the URL without its password, and that password."""
    password = None
    if found := _IN_QUERY.search(url):
        url, password = _IN_QUERY.sub("", url).rstrip("?&"), unquote(found[1])
    if found := _BEFORE_HOST.search(url):
        url, password = f"{url[: found.end(1)]}@{url[found.end() :]}", unquote(found[2])
    return url, password
