"""Finds the route that a request means, also where its client has joined a base URL and a path a little wrongly."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from baton_api.http.exchange import Dialect, Route
from baton_api.validation import shorten
from baton_shared.errors import RequestError

PLACEHOLDER = re.compile(r"\{(\w+)(?::([^}]+))?\}")  # {name}, which matches one segment, or {name:regex}


@dataclass
class Resource:
    """The routes of one path. Several may share a method, and are then told apart by their markers."""

    pattern: re.Pattern[str]
    by_method: dict[str, list[tuple[Dialect, Route]]] = field(default_factory=dict)


class RouteTable:
    def __init__(self, dialects: Sequence[Dialect], root_path: str) -> None:
        self.root_path = prefix_of(root_path)
        self._resources: dict[str, Resource] = {}
        for dialect in dialects:
            for route in dialect.routes:
                resource = self._resources.setdefault(route.path, Resource(_compile(route.path)))
                for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
                    resource.by_method.setdefault(method, []).append((dialect, route))

    def find(self, path: str) -> tuple[Resource, dict[str, str]] | None:
        """The resource, and the values of its placeholders. In `path`, %2F and %25 are still encoded."""
        return next(filter(None, map(self._find_exactly, self._spellings(path))), None)

    def not_found(self, method: str, path: str) -> RequestError:
        """A client that adds /v1 by itself, or needs none, is often given a base URL that has it already."""
        advice = "GET /openapi.json lists the routes."
        prefix, _, rest = _tidy(path).removeprefix(self.root_path).rpartition("/v1/")
        if prefix and self._find_exactly(f"/v1/{rest}"):
            advice = f"The route is /v1/{shorten(rest)}, so take {shorten(prefix)} out of the client's base URL."
        elif not prefix and self._find_exactly(f"/{rest}"):
            advice = f"The route is /{shorten(rest)}, so take /v1 out of the client's base URL."
        return RequestError(f"There is no route {method} {shorten(path)}. {advice}", status=404)

    def _spellings(self, path: str) -> Iterator[str]:
        """A path is tried as it came first, since a model's name within it may have slashes of its own."""
        paths = [path]
        if self.root_path and f"{path}/".startswith(f"{self.root_path}/"):
            paths.insert(0, path.removeprefix(self.root_path))
        for each in paths:
            yield each
            yield _tidy(each)
            yield f"/v1{_tidy(each)}"

    def _find_exactly(self, path: str) -> tuple[Resource, dict[str, str]] | None:
        for resource in self._resources.values():
            if match := resource.pattern.fullmatch(path):
                return resource, {name: unquote(value) for name, value in match.groupdict().items()}
        return None


def prefix_of(root_path: str) -> str:
    """`--root-path` as it stands before a route's path: empty, or with a slash at its start and none at its end."""
    return _tidy(root_path).removesuffix("/")


def _compile(path: str) -> re.Pattern[str]:
    return re.compile(PLACEHOLDER.sub(lambda match: f"(?P<{match[1]}>{match[2] or '[^/]+'})", path))


def _tidy(path: str) -> str:
    """Without doubled slashes, and without one at its end."""
    return "/" + "/".join(filter(None, path.split("/")))
