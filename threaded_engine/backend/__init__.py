"""The only code that imports MLX."""

from ..contracts.backend import Backend


def create_backend() -> Backend:
    from .distributed.ranks import RankBackend, launched_hosts
    from .local import LocalBackend

    hosts = launched_hosts()
    return RankBackend(hosts) if len(hosts) > 1 else LocalBackend()
