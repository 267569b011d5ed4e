"""The only code that imports MLX."""

from ..protocol import Backend


def create_backend() -> Backend:
    from .local import LocalBackend
    from .ranks import RankBackend, launched_hosts

    hosts = launched_hosts()
    return RankBackend(hosts) if len(hosts) > 1 else LocalBackend()
