"""Takes passwords and tokens out of a URI before it is stored or shown."""

import re
import shlex
from urllib.parse import parse_qsl, quote, unquote, urlsplit

#: The keys of a database URI's query that are kept. A driver may take a secret under any other name.
_HARMLESS_KEYS = {"host", "port", "dbname", "database", "user", "driver", "sslmode", "unix_socket", "charset"}
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_URI = re.compile(r"[A-Za-z][\w+.-]*://.*", re.DOTALL)


def is_database(uri: str) -> bool:
    """Whether MLflow would open the URI with SQLAlchemy."""
    return "://" in uri and re.split(r"[+:]", uri)[0] in _DATABASES


def public_uri(uri: str) -> str:
    """The URI without anything that may be secret."""
    if "://" not in uri or (uri.startswith("sqlite:///") and "?" not in uri):
        return uri
    return _public_database(uri) if is_database(uri) else _public_server(uri)


def public_command(command: str) -> str:
    """The command line without the secrets of its URIs."""
    return shlex.join(_URI.sub(lambda found: public_uri(found[0]), word) for word in shlex.split(command))


def redacted(message: str, uri: str) -> str:
    """A library's error message without the secrets of `uri`, which it may quote whole or in part."""
    shown = public_uri(uri)
    rest = uri.partition("://")[2]
    pieces = [value for _, value in parse_qsl(rest.partition("?")[2])]
    pieces += [rest.rpartition("@")[0].partition(":")[2], *re.split(r"[:/@?&=;]", unquote(rest))]
    secrets = {
        form for piece in pieces for form in (piece, unquote(piece), quote(piece)) if form not in shown
    }
    parts = message.split(uri)
    for secret in sorted(secrets, key=len, reverse=True):
        parts = [re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", part) for part in parts]
    return shown.join(parts)


def _public_database(uri: str) -> str:
    from sqlalchemy import URL, make_url  # slow to import, and seldom needed

    try:
        url = make_url(uri)
    except ValueError:  # a port that is no number
        return _public_server(uri)
    # A password's own @ leaves the rest of it in the host, or in the database's name.
    if "@" in f"{url.host}{url.database}" and url.password:
        scheme, _, rest = uri.partition("://")
        return _public_database(f"{scheme}://{url.username}@{rest.partition('?')[0].rpartition('@')[2]}")
    query = {key: value for key, value in url.query.items() if key.lower() in _HARMLESS_KEYS}
    return URL.create(
        url.drivername, url.username, None, url.host, url.port, url.database, query
    ).render_as_string()


def _public_server(uri: str) -> str:
    """A server's user name may be a token, so it goes too."""
    scheme, _, rest = uri.partition("://")
    try:
        parts = urlsplit(uri)
        _ = parts.port
    except ValueError:  # a password's own / or # has cut the address short
        return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"
    return f"{scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
